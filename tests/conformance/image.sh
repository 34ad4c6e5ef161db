# shellcheck shell=bash disable=SC2154  # the script that sources this file names the suite
# One root filesystem stands in for all of the suite's images that are not busybox.
make_image() {
  local root=$suite/image
  unshare --mount debootstrap --variant=minbase --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
    --include=bind9-dnsutils,curl,netcat-openbsd,iproute2,procps,busybox,nginx-light \
    bookworm "$root" http://deb.debian.org/debian >"$suite/debootstrap.log"
  rm -rf "$root"/var/{cache/apt,lib/apt} "$root"/usr/share/{doc,locale,man}
  install "$REPO/tests/conformance/wget" "$root/usr/bin/"
  ln -s /usr/bin/busybox "$root/usr/bin/netstat"
  mkdir -p "$root"/{uploads,usr/local/apache2/htdocs}
  # Tests that expect Apache move pages into its folder.
  sed -i 's#/var/www/html#/usr/local/apache2/htdocs#' "$root/etc/nginx/sites-available/default"
  echo ok >"$root/usr/local/apache2/htdocs/index.html"
  echo '{"image": "nautilus.jpg"}' >"$root/usr/local/apache2/htdocs/data.json"
  cp "$suite"/bin/{agnhost,localhost.*} "$root/"
  ln -s agnhost "$root/agnhost-2"
  install -m6755 "$suite/bin/nonewprivs" "$root/usr/local/bin/nnp"
}

# push_web_server NAME:TAG: tests of rolling updates need these to be different images.
push_web_server() {
  push_image "$suite/image" "{\"Cmd\": [\"nginx\", \"-g\", \"daemon off;\"], \"Labels\": {\"name\": \"$1\"}}" "$1"
}

# Two tests pull one private image, with a secret and without.
start_guard() {
  local node
  if ! registry_request "http://$HUB_IP:5002/v2/" 2>/dev/null; then
    # shellcheck disable=SC2016  # the inner shell expands these
    daemon guard unshare --mount sh -ec 'for folder in run var/lib/nginx; do mount -t tmpfs tmpfs "$0/$folder"; done
      cp "$1" "$0/run/"; exec chroot "$0" nginx -e stderr -c /run/guard.conf' "$suite/image" "$REPO/tests/conformance/guard.conf"
    await registry_request "http://$HUB_IP:5002/v2/"
  fi
  for node in $(<"$STATE/shared-nodes"); do
    render hosts.toml "REGISTRY=$HUB_IP:5002" | put "$node" /etc/containerd/certs.d/gcr.io/hosts.toml
  done
}
