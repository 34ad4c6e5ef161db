# shellcheck shell=bash disable=SC2034  # `run` uses its names
# Kubernetes' end-to-end suite, built from Debian 12's source package (v1.20), and stand-ins for its images.

suite=$CACHE/e2e-1.20
NO_COLOR_FLAG=noColor
source=$suite/go/src/k8s.io/kubernetes

fetch_source() {
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$suite/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$suite/lists" -o APT::Sandbox::User=root)
  mkdir -p "$source" "$suite/lists/partial"
  echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian bookworm main" \
    >"$suite/sources.list"
  (cd "$suite" && "${apt[@]}" update && "${apt[@]}" source --download-only kubernetes)
  tar -xf "$suite"/kubernetes_*.orig.tar.gz -C "$source" --strip-components=1
  # The framework waits for a token Secret, which service accounts no longer get. No test is changed.
  sed -i 's/len(t.Secrets) > 0/t != nil/' "$source/test/e2e/framework/util.go"
}

compile() (
  cd "$source" || exit
  export PATH=$suite/bin:$suite/toolchain/bin:$PATH GOPATH=$suite/go GOBIN=$suite/bin GOCACHE=$suite/go/cache
  export GO111MODULE=off CGO_ENABLED=0
  # The tests spend their time waiting, so optimising them would only lengthen the build.
  local quick=('-gcflags=k8s.io/...=-N -l -dwarf=false' '-ldflags=-s -w')
  go install "${quick[@]}" ./vendor/github.com/{go-bindata/go-bindata/go-bindata,onsi/ginkgo/ginkgo} \
    ./test/images/{agnhost,nonewprivs}
  go-bindata -pkg generated -o test/e2e/generated/bindata.go \
    test/{conformance/testdata,e2e/testing-manifests,images,fixtures}/...
  go-bindata -pkg generated -o staging/src/k8s.io/kubectl/pkg/generated/bindata.go translations/...
  cp test/images/agnhost/porter/localhost.* "$suite/bin/"
  go test -c -vet=off "${quick[@]}" -o "$suite/bin/e2e.test" ./test/e2e
)

build_suite() {
  command -v micromamba >/dev/null ||
    die "building the suite needs micromamba, for Go 1.17: install it, or set E2E_TEST to a suite of your own"
  say "building Kubernetes' end-to-end suite (about six minutes)"
  fetch_source
  quietly micromamba create -y -p "$suite/toolchain" -c conda-forge go-nocgo=1.17
  compile
  rm -rf "$suite"/{go,toolchain,lists,sources.list,kubernetes_*}
  make_image
}

push_images() {
  local web
  start_guard
  push_image "$BASE_IMAGES/pause" '{"Entrypoint": ["/pause"]}' pause:3.2
  push_image "$BASE_IMAGES/busybox" '{"Cmd": ["sh"]}' library/busybox:1.29 authenticated-image-pulling/alpine:3.7
  push_image "$BASE_IMAGES/busybox" '{"User": "1234", "Cmd": ["sh"]}' kubernetes-e2e-test-images/nonroot:1.0
  push_image "$suite/image" '{"Entrypoint": ["/agnhost"], "Cmd": ["pause"]}' e2e-test-images/agnhost:2.21
  push_image "$suite/image" '{"Cmd": ["nnp"]}' kubernetes-e2e-test-images/nonewprivs:1.0
  push_image "$suite/image" '{"Cmd": ["bash"]}' kubernetes-e2e-test-images/jessie-dnsutils:1.0
  for web in library/nginx:1.1{4,5}-alpine library/httpd:2.4.3{8,9}-alpine kubernetes-e2e-test-images/nautilus:1.0; do
    push_web_server "$web"
  done
}
