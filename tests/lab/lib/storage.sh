# shellcheck shell=bash
# The images of the volume tests: PostgreSQL, and the Go plugin in tests/plugin.

POSTGRES=17
STORAGE_PACKAGES=$CACHE/storage-packages-1
STORAGE_IMAGES=$CACHE/storage-images-$(cat "$REPO"/tests/plugin/* | cksum | cut -d' ' -f1)

fetch_storage_packages() {
  say "fetching PostgreSQL and Go (about a minute)"
  unpack_packages "$1" trixie install "postgresql-$POSTGRES" golang-go golang-google-grpc-dev protobuf-compiler protoc-gen-go
}

# with_storage_packages FOLDER: runs the script in the input among those packages, with the folder at /mnt.
with_storage_packages() {
  # shellcheck disable=SC2016  # the inner shell expands these
  unshare --mount --net sh -ec 'mount -t overlay overlay -o "lowerdir=$1" "$0/root"; cd "$0/root"
    mount --bind "$0" mnt; mount --rbind /dev dev; mount -t proc proc proc; mount -t tmpfs tmpfs tmp
    exec env -i PATH=/usr/bin HOME=/tmp "$(command -v chroot)" . bash -euo pipefail' "$1" "$STORAGE_PACKAGES:$ROOTFS"
}

build_storage_images() {
  say "building the volume tests' images (about a minute)"
  mkdir -p "$1/root"
  cp -r "$REPO/tests/plugin" "$1/source"
  cp -a "$BASE_IMAGES/busybox" "$1/postgres"
  echo 'postgres:x:999:999::/tmp:/bin/sh' >>"$1/postgres/etc/passwd"
  with_storage_packages "$1" <<SCRIPT
cd /mnt/source
gofmt -d . | (! grep '')
protoc --go_out=. messages.proto
export GO111MODULE=off GOPATH=/usr/share/gocode CGO_ENABLED=0
go build -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' -o ../plugin .
cd /usr/lib/postgresql/$POSTGRES
files=("\$PWD"/{bin/{postgres,initdb,psql,pg_isready},lib/{plpgsql,dict_snowball}.so})
cp -L --parents "\${files[@]}" \$(ldd "\${files[@]}" | grep -o '/lib[^ ]* (' | tr -d '(' | sort -u) /mnt/postgres
cp -r --parents /usr/share/{postgresql,zoneinfo/UTC,zoneinfo/Etc} /mnt/postgres
SCRIPT
}

set_up_storage() {
  set_up
  once "$TRAEFIK" fetch_traefik
  once "$STORAGE_PACKAGES" fetch_storage_packages
  once "$STORAGE_IMAGES" build_storage_images
}

push_storage() {
  [[ -e $STORAGE_IMAGES.done ]] || die "the volume tests' images are missing: run '$LAB/lab setup-storage'"
  push_program "$STORAGE_IMAGES/plugin" library/plugin:1
  push_image "$STORAGE_IMAGES/postgres" "{\"Env\": [\"PATH=/usr/lib/postgresql/$POSTGRES/bin:/bin\"]}" library/postgres:1
}
