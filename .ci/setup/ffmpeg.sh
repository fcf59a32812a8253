# Debian's ffmpeg, unpacked under build/ffmpeg, which writes the raw frames of the camera tests.
(
    set -euo pipefail
    source .ci/unpack-debs.sh
    root="$PWD/build/ffmpeg"
    rm -rf "$root" "$root.apt"
    unpack_debs "$root" "$(dpkg --print-architecture)" install -y --download-only \
        --no-install-recommends ffmpeg
    # The C library must match the system's dynamic loader.
    find "$root" \( -name libc.so.6 -o -name libm.so.6 \) -delete
    libraries=$(echo "$root"/{,usr/}lib/*-linux-gnu "$root"/usr/lib/*-linux-gnu/{blas,lapack,pulseaudio})
    cat >"$root/ffmpeg" <<SCRIPT
#!/bin/sh
LD_LIBRARY_PATH='${libraries// /:}' exec '$root/usr/bin/ffmpeg' "\$@"
SCRIPT
    chmod +x "$root/ffmpeg"
    "$root/ffmpeg" -version >/dev/null
)
