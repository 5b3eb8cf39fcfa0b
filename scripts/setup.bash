# Set-up that scripts/ppmq and scripts/test share. It writes only to stderr, and leaves stdin unread.
# shellcheck shell=bash

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
venv=$root/.venv

say() { printf 'ppmq: %s\n' "$*" >&2; }

# Runs a command while no other copy of these scripts is setting anything up.
alone() {
    (
        flock --nonblock 9 || { say "waiting for another set-up in $root"; flock 9; }
        "$@"
    ) 9<"$root/scripts" </dev/null >&2
}

# Runs apt-get as root, if that takes no password.
apt_get() {
    local as_root=()
    command -v apt-get >/dev/null || return
    ((EUID == 0)) || { sudo -n true 2>/dev/null && as_root=(sudo -n); } || return
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120 "$@" 9<&-
}

# Usage: system_packages WHY PACKAGE...
system_packages() {
    say "$1"
    shift
    apt_get update || true
    apt_get install --no-install-recommends "$@" >/dev/null && { say "installed $*"; return; }
    say "on Debian or Ubuntu, run: sudo apt-get install $*"
    return 1
}

has_java() {
    local version
    version=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1) || return
    [[ $version =~ version\ \"([0-9]+) ]] && ((BASH_REMATCH[1] >= 17))
}

need_java() {
    has_java && return
    if [[ -n ${JAVA_HOME:-} ]]; then
        say "Spark needs Java 17 or later, and JAVA_HOME ($JAVA_HOME) has none. Correct it, or unset it"
        return 1
    fi
    local package=default-jre-headless
    if grep -qsE '^VERSION_CODENAME=(jammy|focal|bullseye)$' /etc/os-release; then # their default is 11
        package=openjdk-17-jre-headless
    fi
    alone system_packages "Spark needs Java 17 or later" "$package" && has_java
}

# plyvel has wheels up to Python 3.12, so those come first. A distribution's is built to be faster than pyenv's.
find_python() {
    local python
    for python in /usr/bin/python3.1{2,1}; do
        if "$python" -c 'import ensurepip' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    for python in python3.12 python3.11 /usr/bin/python3.1{2,1} python3 python3.1{3,4,5}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    return 1
}

make_venv() {
    local python
    "$venv/bin/python" -m pip --version &>/dev/null && return
    if ! python=$(find_python); then
        system_packages "ppmq needs Python 3.11 or later" python3 python3-venv || return
        python=$(find_python) || { say "this system's Python is older than 3.11"; return 1; }
    fi
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then
        system_packages "Python's venv module is missing" "${python##*/}-venv" || return
    fi
    say "making $venv"
    "$python" -m venv --clear "$venv"
}

need_plyvel_buildable() {
    "$venv/bin/python" -c '
import importlib.util, platform, sys
wheel = sys.version_info < (3, 13) and platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc"
sys.exit(not (wheel or importlib.util.find_spec("plyvel")))' && return
    local headers
    headers=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    printf '#include <%s>\n' Python.h leveldb/db.h | g++ -I"$headers" -E -x c++ - &>/dev/null && return
    system_packages "plyvel has no wheel for this Python and machine, and must be built" \
        g++ libleveldb-dev python3-dev
}

# A part's stamp says what it was installed from. It is written last, and is empty while pip runs.
fingerprint() { echo "$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"; }

is_installed() {
    [[ -x $venv/bin/python && -f $venv/installed-$1 && $(<"$venv/installed-$1") == "$(fingerprint)" ]]
}

install_part() {
    is_installed "$1" && return
    make_venv && need_plyvel_buildable || return
    local stamp=$venv/installed-$1 target=".[$1]" repair=()
    [[ $1 == ppmq ]] && target=.
    [[ -f $stamp && ! -s $stamp ]] && repair=(--ignore-installed)
    say "installing $1 into $venv"
    : >"$stamp"
    cd "$root" || return
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "${repair[@]}" \
        --constraint constraints.txt --editable "$target" || { say "pip could not install $1"; return 1; }
    fingerprint >"$stamp"
}

# Usage: need ppmq | need EXTRA
need() { is_installed "$1" || alone install_part "$1"; }
