# shellcheck shell=bash
# What every layer in tests/layers/ shares. A layer starts with:
#
#   # shellcheck source=tests/layers.sh
#   source "$(dirname "$0")/../layers.sh"
#
# and then runs in the repository's root, stopping at the first command that fails.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$root"
# Absolute and exported, so that crates outside the workspace share the folder.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR
# Environments and downloads, kept from run to run.
cache=$CARGO_TARGET_DIR/test-tools
mkdir -p "$cache"
# The exit status by which tests/run knows a skipped layer.
skipped=77

# skip REASON: ends the layer. Under CI=true that is a failure.
skip() {
    if [[ ${CI:-} == true ]]; then
        echo "FAILED, since nothing may skip under CI=true: $*" >&2
        exit 1
    fi
    echo "SKIPPED: $*" >&2
    exit "$skipped"
}

# apt_install PACKAGE...: installs those that are missing, or skips the layer.
apt_install() {
    local package missing=() as_root=()
    command -v dpkg-query >/dev/null || skip "only Debian and Ubuntu can install $*"
    for package; do
        [[ $(dpkg-query -W -f='${db:Status-Status}\n' "$package" 2>/dev/null) =~ (^|$'\n')installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    # apt waits for its lock on the packages, but not for those on its lists and downloads.
    local apt=(flock "$cache/apt.lock" "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    echo "Installing ${missing[*]}" >&2
    # One unreachable source fails the update, yet the packages may come from another.
    "${apt[@]}" update >&2 || true
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 || skip "cannot install ${missing[*]}"
}

# is_current PREFIX SPEC...: whether that environment was completed from just these specs.
is_current() {
    [[ -f $1/.specs && $(<"$1/.specs") == "$*" ]]
}

# conda_env NAME SPEC...: prints the prefix of an environment from conda-forge. Fails without micromamba.
conda_env() {
    local prefix=$cache/${1:?}
    shift
    if ! is_current "$prefix" "$@"; then
        command -v micromamba >/dev/null || return 1
        rm -rf "$prefix"
        micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@" >&2 || return 1
        echo "$prefix $*" >"$prefix/.specs"
    fi
    echo "$prefix"
}

# python_env NAME PACKAGE...: prints the prefix of a virtual environment with these packages from PyPI.
python_env() {
    local prefix=$cache/${1:?}
    shift
    if ! is_current "$prefix" "$@"; then
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
        python3 -m venv --clear "$prefix" >&2 || return 1
        if (($#)); then
            "$prefix/bin/pip" install -q --disable-pip-version-check "$@" >&2 || return 1
        fi
        echo "$prefix $*" >"$prefix/.specs"
    fi
    echo "$prefix"
}

# done_installing: ends a layer that tests/run has started early, only to install what it needs.
done_installing() {
    [[ -z ${INSTALL_ONLY:-} ]] || exit 0
}

# build: builds the workspace in the dev profile, and exports $target, the folder of `muster` and libmuster.so.
# A layer calls it when it has installed all that it needs.
build() {
    done_installing
    export target=${PREBUILT:-$CARGO_TARGET_DIR/debug}
    [[ -z ${PREBUILT:-} ]] || return 0
    command -v cc >/dev/null || apt_install build-essential
    # With the examples, the dependencies have the features that they have in tests, and are compiled once.
    cargo build --workspace --lib --bins --examples
}
