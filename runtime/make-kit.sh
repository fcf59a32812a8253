#!/usr/bin/env bash
# On a machine with a network: collects all that an offline machine needs into one directory.
#
#   PYTHON=python3.10 runtime/make-kit.sh PACK KIT [EXTRAS [REQUIREMENT...]]
#
# PYTHON must have the board's Python version, since pip picks dependencies for the Python that
# runs it. MACHINE (aarch64) and GLIBC (2.35, as in JetPack 6) describe the board.
# WHEEL is the edgejscc wheel to include. By default it is built from this checkout.
set -euo pipefail
fail() { echo "Error: $1" >&2; exit 2; }

[ $# -ge 2 ] || fail "Usage: make-kit.sh PACK KIT [EXTRAS [REQUIREMENT...]]"
pack=$1 kit=${2%/} extras=${3:-onnxruntime}
python=${PYTHON:-python3} machine=${MACHINE:-aarch64} glibc=${GLIBC:-2.35}
recipes=$(cd "$(dirname "$0")" && pwd)
[ -f "$pack" ] || fail "There is no file $pack. Write one with 'edgejscc pack'."
[[ $pack == *.onboard.pack || $pack == *.ground.pack ]] ||
    fail "The services find packs by name. End it in .onboard.pack or .ground.pack."
[ ! -e "$kit" ] || fail "$kit exists. Choose a new directory."
if [ -n "${WHEEL:-}" ]; then
    [[ -f $WHEEL && ${WHEEL##*/} == edgejscc-*.whl ]] || fail "WHEEL=$WHEEL is not an edgejscc wheel."
elif [ ! -f "$recipes/../pyproject.toml" ]; then
    fail "$recipes is not in a source checkout. Set WHEEL to the path of the edgejscc wheel."
fi

staging=$(mktemp -d -- "$kit.XXXXXX")
trap 'rm -rf -- "$staging"' EXIT
platforms=(--platform "manylinux2014_$machine")
for minor in $(seq 17 "${glibc#2.}"); do platforms+=(--platform "manylinux_2_${minor}_$machine"); done

# The kit includes pip, because JetPack's Python cannot install it into a new environment.
# It also builds the wheel, which Ubuntu 22.04's pip 22.0.2 cannot.
"$python" -m pip download -q --no-deps -d "$staging/wheels" pip
pip=$(echo "$staging"/wheels/pip-*.whl)/pip
"$python" "$pip" wheel -q --no-deps -w "$staging/wheels" "${WHEEL:-$recipes/..}"
wheel=("$staging"/wheels/edgejscc-*.whl)
"$python" -m pip download -q --only-binary :all: "${platforms[@]}" -d "$staging/wheels" \
    "${wheel[0]}[$extras]" "${@:4}"
cp -r -- "$pack" "$recipes"/{install.sh,onboard.py,ground.py,flowgraph.py,systemd} "$staging"
echo "$extras" >"$staging/extras"
"$python" -c 'import sys; print("%d.%d" % sys.version_info[:2], sys.argv[1])' "$machine" >"$staging/target"
sums=$(cd "$staging" && find . -type f -print0 | sort -z | xargs -0 sha256sum)
echo "$sums" >"$staging/SHA256SUMS"
chmod 755 "$staging"
mv -- "$staging" "$kit"
echo "Wrote $kit for Python $(cat "$kit/target"). Copy it to the board, and run its install.sh."
