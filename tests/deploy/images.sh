# shellcheck shell=bash disable=SC2154 # $name and $work are docker.sh's.
# The tests' images. They come from no registry but from this machine's distribution, so what is built here runs in them.

# shellcheck source=/dev/null
read -r origin release < <(source /etc/os-release && echo "$ID ${VERSION_CODENAME:-}")

# apt_settings: writes this machine's mirror, and its way there, to sources.list and apt.conf in $work.
apt_settings() {
    apt-get -qq update || true
    # Third parties' sources are signed with keys that an image lacks.
    # shellcheck disable=SC2016 # These are apt's variables.
    apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Identifier: Packages' \
        "Release: $release" "Origin: ${origin^}" | sort -u >"$work/sources.list"
    [[ -s $work/sources.list ]] || skip "apt has no source for ${origin^} $release"
    { apt-config dump Acquire::{http,https,Check-Date,Check-Valid-Until} && echo 'Acquire::Retries "5";'; } >"$work/apt.conf"
}

# debian_image NAME VARIANT PACKAGE,...: sets $image to one from mmdebstrap, which is kept from run to run.
debian_image() {
    image=muster-test-$1:$release-$(cksum <<<"$3" | cut -d' ' -f1)
    if docker image inspect "$image" >/dev/null 2>&1; then return; fi

    apt_install mmdebstrap
    echo "Building $image"
    apt_settings
    # shellcheck disable=SC2016 # mmdebstrap expands it. A mirror's or proxy's password must not stay in the image.
    mmdebstrap --quiet --variant="$2" --include="$3" --aptopt="$work/apt.conf" \
        --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/locale/*' \
        --customize-hook='truncate -cs0 "$1"/etc/apt/apt.conf.d/99mmdebstrap "$1"/etc/apt/sources.list' \
        "$release" "$work/system.tar" "$work/sources.list"
    docker import "$work/system.tar" "$image" >/dev/null
    rm "$work/system.tar"
}

# system_image: sets $system to an image with systemd and Slurm.
system_image() {
    debian_image base essential systemd,dbus,procps,munge,slurmctld,slurmd,slurm-client
    # shellcheck disable=SC2034 # The layers use it.
    system=$image
}

# small_image: makes $name-small, from a few of this machine's commands and the libraries that they and `muster` need.
# Some storage drivers read a whole image at each step of a build.
small_image() {
    local commands=(/bin/{sh,cat,chown,ln,mkdir,sleep,tar})
    ldd "${commands[@]}" "$work/bin/muster" | grep -oP '/\S+(?= \(0x)' | sort -u >"$work/libraries"
    # Programs that were linked against an older C library ask for these too.
    ldconfig -p | grep -oP '/\S+/lib(dl|pthread|resolv|rt)\.so\.\d+$' >>"$work/libraries"
    mkdir -m 755 "$work/small"
    (umask 022 && xargs -a "$work/libraries" cp --parents -t "$work/small" "${commands[@]}")
    tar -C "$work/small" -c . | docker import - "$name-small" >/dev/null
}

# muster_image: builds deploy/container/Dockerfile as $name, and its first stage as $name-stage, on the small image.
# The builder's cargo hands over the binary from `programs`.
muster_image() {
    small_image
    install -D -t "$work/small/usr/local/bin" tests/deploy/cargo "$work/bin/muster"
    tar -C "$work/small" -c . | docker import - "$name-builder" >/dev/null
    local build=(docker build --force-rm --network none -f deploy/container/Dockerfile
        --build-arg "BUILDER=$name-builder" --build-arg "BASE=$name-small")
    { "${build[@]}" -t "$name-stage" --target build . && "${build[@]}" -t "$name" .; } >"$work/build.log" 2>&1 ||
        fail "$(<"$work/build.log")"
}
