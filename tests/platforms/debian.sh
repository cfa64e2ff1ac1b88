# Sourced by vm.sh and aarch64.sh: downloads Debian packages into a folder, and installs nothing.

need() {
    command -v "$1" >/dev/null || { echo "$1 is missing: install Debian's $2 (see docs/internals/testing.md)" >&2; exit 1; }
}

# use_suite FOLDER ARCHITECTURE TYPE SUITE COMPONENT points `private_apt` at one suite of this machine's mirror.
use_suite() {
    local mirror
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$') ||
        { echo "apt has no Debian mirror configured" >&2; exit 1; }
    apt_root=$1 apt_architecture=$2
    mkdir -p "$apt_root"/{lists/partial,archives/partial,none}
    : >"$apt_root/status"
    echo "$3 [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $4 $5" >"$apt_root/sources.list"
    private_apt apt-get -qq --error-on=any update
}

private_apt() {
    "$1" -o Dir::State="$apt_root" -o Dir::State::status="$apt_root/status" -o Dir::Cache="$apt_root" \
        -o Dir::Etc::sourcelist="$apt_root/sources.list" -o Dir::Etc::sourceparts="$apt_root/none" \
        -o APT::Architecture="$apt_architecture" -o APT::Architectures="$apt_architecture" \
        -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1 -o Acquire::Retries=3 "${@:2}"
}
