# Substitutes for a board: TensorRT's builder and bindings, Python 3.10, an emulated Arm
# machine and an SSH server. All of it is unpacked under build/boards, where tests/boards looks.
# It needs apt-get, gcc and micromamba.
(
    set -euo pipefail
    tools="$PWD/build/boards"
    python="$PWD/.venv/bin/python"
    rm -rf "$tools"
    mkdir -p "$tools"
    unpack_wheels() { "$python" -m pip install -q --no-compile --only-binary :all: --target "$@"; }
    source .ci/unpack-debs.sh

    # The builder is proprietary, so it is a test tool and no dependency.
    unpack_wheels "$tools/rtx" --no-deps \
        tensorrt-rtx-cu13-libs==1.7.1.116 tensorrt-rtx-cu13-bindings==1.7.1.116

    # JetPack 6's Python, and the index from which the tests make their offline kits.
    micromamba create -q -y -p "$tools/python3.10" -c conda-forge python=3.10 pip >/dev/null
    "$tools/python3.10/bin/python" -m pip download -q -d "$tools/wheelhouse" \
        ".[onnxruntime]" hatchling pip

    # Each version's bindings import once empty libraries give the linker its symbols.
    for wheel in tensorrt-bindings==8.6.1 tensorrt-cu12-bindings==10.3.0 \
        tensorrt-cu13-bindings==10.13.3.9 tensorrt-cu13-bindings==11.4.0.106; do
        directory="$tools/bindings/${wheel##*=}"
        unpack_wheels "$directory" --python-version 3.10 --no-deps "$wheel"
        module="$directory/tensorrt_bindings/tensorrt.so"
        nm -Du "$module" | awk '$1 == "U" && $2 !~ /@|^_?Py|^dl/ { print "void " $2 "(void) {}" }' \
            >"$directory/empty.c"
        for library in $(readelf -d "$module" | grep -o 'libnv[a-z_]*\.so\.[0-9]*'); do
            gcc -shared -fPIC -o "$directory/tensorrt_bindings/$library" "$directory/empty.c"
        done
    done

    # It cannot share an environment with the plain package.
    unpack_wheels "$tools/onnxruntime-gpu" --no-deps onnxruntime-gpu

    unpack_debs "$tools/host" "$(dpkg --print-architecture)" \
        download qemu-user-static openssh-server openssh-client libwrap0
    if [ "$(id -u)" = 0 ]; then  # only a server run by root separates its privileges
        id sshd >/dev/null 2>&1 || useradd --system --shell /usr/sbin/nologin sshd
        mkdir -p /run/sshd
    fi

    unpack_debs "$tools/arm" arm64 install -y --download-only --no-install-recommends \
        python3 libstdc++6
    version=$(readlink "$tools/arm/usr/bin/python3")
    unpack_wheels "$tools/arm/wheels" --python-version "${version#python}" \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 \
        numpy pillow msgspec typer rich onnxruntime ai-edge-litert
    # Both backends read the CPU's features here, and crash on those of an x86.
    mkdir -p "$tools/arm/proc"
    for core in $(seq 0 $(($(getconf _NPROCESSORS_CONF) - 1))); do
        printf '%s\t: %s\n' processor "$core" Features "fp asimd evtstrm crc32 cpuid" \
            "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x0 "CPU part" 0xd08 \
            "CPU revision" 3
        echo
    done >"$tools/arm/proc/cpuinfo"
)
