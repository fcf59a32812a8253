# The part of Debian's GNU Radio that runtime/flowgraph.py imports, with Debian's Python, unpacked
# under build/gnuradio. The whole package would install Qt and Boost's headers too, for minutes.
(
    set -euo pipefail
    source .ci/unpack-debs.sh
    root="$PWD/build/gnuradio"
    architecture=$(dpkg --print-architecture)
    rm -rf "$root" "$root.apt"
    unpack_debs "$root" "$architecture" install -y --download-only --no-install-recommends \
        python3-numpy '?name(^libgnuradio-channels)' '?name(^libgnuradio-digital)'
    unpack_debs "$root" "$architecture" download gnuradio
    # The C library must match the system's dynamic loader.
    find "$root" \( -name libc.so.6 -o -name libm.so.6 \) -delete
    libraries=$(echo "$root"/{,usr/}lib/*-linux-gnu "$root"/usr/lib/*-linux-gnu/{blas,lapack})
    cat >"$root/python3" <<SCRIPT
#!/bin/sh
LD_LIBRARY_PATH='${libraries// /:}' exec '$root/usr/bin/python3' -E "\$@"
SCRIPT
    chmod +x "$root/python3"
    "$root/python3" -c "from gnuradio import blocks, channels, digital, filter, gr"
)
