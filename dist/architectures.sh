# shellcheck shell=bash
# The architectures that are released, by Debian's and Kubernetes' names for them.

declare -A MACHINES=([amd64]=x86_64 [arm64]=aarch64)

is_native() { [[ $1 == "$(dpkg --print-architecture)" ]]; }

# machine ARCHITECTURE: its name in `uname -m`, rpm and compilers.
machine() { echo "${MACHINES[$1]?is not amd64 or arm64}"; }

rust_target() { echo "$(machine "$1")-unknown-linux-gnu"; }

# release_folder TARGET_FOLDER ARCHITECTURE: where `dist/cargo` leaves a release build.
release_folder() { if is_native "$2"; then echo "$1/release"; else echo "$1/$(rust_target "$2")/release"; fi; }
