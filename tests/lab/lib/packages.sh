# shellcheck shell=bash
# Installs Debian packages on this machine.

# install_packages NAME...: installs those that are missing.
install_packages() {
  local package missing=()
  command -v apt-get >/dev/null || die "needs apt-get (Debian or Ubuntu), to install: $*"
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || die "needs root, to install: ${missing[*]}"
  say "installing ${missing[*]}"
  quietly apt-get update
  DEBIAN_FRONTEND=noninteractive quietly apt-get install -y --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}"
}
