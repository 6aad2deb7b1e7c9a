# shellcheck shell=bash
# System packages, for scripts/install. Keep to bash 3.2, which is what macOS has.

say() { echo "$*" >&2; }
die() { say "error: $*"; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }

as_root() {
  if [[ $(id -u) == 0 ]]; then "$@"; else sudo "$@"; fi
}

# package_names MANAGER NEED
package_names() {
  case $1:$2 in
    apt-get:compiler) echo build-essential python3-dev ;;
    apt-get:venv) "${python:?}" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])' ;;
    apt-get:postgres) echo postgresql ;;
    apt-get:chromium) echo chromium fonts-liberation ;;
    apt-get:redis) echo redis-server ;;
    dnf:compiler) echo gcc gcc-c++ make python3-devel ;;
    dnf:venv) echo python3-pip ;;
    dnf:postgres) echo postgresql-server ;;
    dnf:iproute2) echo iproute ;;
    brew:venv) echo python ;;
    brew:compiler) echo gcc ;;
    brew:postgres) echo postgresql@17 ;;
    *) echo "$2" ;;
  esac
}

# install_system NEED...; a need is compiler, venv, git, chromium, iproute2, postgres or redis.
install_system() {
  local manager need packages=()
  for manager in apt-get dnf brew ""; do
    if has "$manager"; then break; fi
  done
  [[ -n $manager ]] || die "found no apt-get, dnf or brew; install these, then run this again: $*"
  for need in "$@"; do
    # shellcheck disable=SC2207
    packages+=($(package_names "$manager" "$need"))
  done
  local line="$manager install ${packages[*]}"
  if [[ $manager != brew && $(id -u) != 0 ]] && ! has sudo; then
    die "system packages are missing, and there is no sudo; as root, run: $line"
  fi
  say "Installing system packages: $line"
  case $manager in
    apt-get) apt_install "${packages[@]}" ;;
    dnf) as_root dnf install --assumeyes --quiet "${packages[@]}" ;;
    brew) brew install "${packages[@]}" ;;
  esac >&2 || die "could not install system packages; run this yourself: $line"
}

apt_install() {
  local package service new_services=()
  # Debian starts a server that it installs, and Tierline runs its own. A service that was
  # already here is somebody's, and is left alone.
  for package in "$@"; do
    case $package in
      postgresql | redis-server) [[ -e /etc/init.d/$package ]] || new_services+=("$package") ;;
    esac
  done
  as_root apt-get update -qq || say "apt-get update failed; trying with the lists that it has"
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "$@" || return
  for service in ${new_services[@]+"${new_services[@]}"}; do
    say "Turning off the new system-wide $service service, since Tierline runs its own"
    as_root systemctl disable --now "$service" >/dev/null 2>&1 ||
      as_root service "$service" stop >/dev/null 2>&1 || true
  done
}

ensure_compiler() {
  if [[ $(uname -s) == Darwin ]]; then
    xcode-select --print-path >/dev/null 2>&1 ||
      die "a C++ compiler is needed; run \`xcode-select --install\`, then run this again"
  elif ! has "${CC:-cc}" || ! has "${CXX:-c++}"; then
    install_system compiler
  fi
}
