#!/usr/bin/env bash
# On the offline machine: installs the kit that this script is in.
#
#   sudo KIT/install.sh [PREFIX]
#
# The environment and the pack in use change only after the new ones pass their self-test.
set -euo pipefail
fail() { echo "Error: $1" >&2; exit 2; }

kit=$(cd "$(dirname "$0")" && pwd)
prefix=$(realpath -m -- "${1:-/opt/edgejscc}") python=${PYTHON:-python3}
(cd "$kit" && sha256sum --check --quiet SHA256SUMS) || fail "The kit is corrupt. Copy it again."
target="$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])') $(uname -m)"
[ "$target" = "$(cat "$kit/target")" ] ||
    fail "The kit is for Python $(cat "$kit/target"), but this machine has $target. Rebuild it."
pack=$(echo "$kit"/*.pack)
installed="$prefix/packs/$(basename "$pack")"
if [[ $pack == *.ground.pack && -e $installed ]] && ! cmp -s "$pack" "$installed"; then
    fail "$installed differs, and old recordings may need it. Rename it first."
fi

mkdir -p "$prefix/packs" "$prefix/releases"
release=$(mktemp -d "$prefix/releases/$(date +%Y%m%d).XXXXXX")
trap 'rm -rf "$release"' EXIT
chmod 755 "$release"
options=(--without-pip)
# TensorRT is one of JetPack's system packages.
if grep -q tensorrt "$kit/extras"; then options+=(--system-site-packages); fi
"$python" -m venv "${options[@]}" "$release"
"$release/bin/python" "$(echo "$kit"/wheels/pip-*.whl)/pip" install -q --no-index "$kit"/wheels/*.whl

export EDGEJSCC_CACHE="$prefix/engines"
if grep -q tensorrt "$kit/extras"; then "$release/bin/edgejscc" build "$pack"; fi
"$release/bin/edgejscc" doctor "$pack"

cp "$pack" "$installed.partial"
sync "$installed.partial"
if cmp -s "$pack" "$installed"; then backup=none; else backup=numbered; fi
mv --backup="$backup" "$installed.partial" "$installed"
trap - EXIT
ln -sfT "$release" "$prefix/venv"
if [[ $pack == *.onboard.pack ]]; then ln -sfT "$installed" "$prefix/onboard.pack"; fi
echo "Installed $prefix/venv/bin/edgejscc and $installed."
