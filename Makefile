# Each target installs what it needs, so it wants root on Debian or Ubuntu. See docs/testing.md.

LAB := tests/lab/lab
# `make test DAEMONS=upstream` runs the same tests on Kubernetes' own kubelet and kube-proxy.
export DAEMONS ?= ours
# Arguments for `cargo test`, such as TESTS='--test pods probes'.
TESTS ?=

# Runs a command with a fresh lab of the given name, and takes the lab down however the command ends.
with_lab = export LAB_NAME=$${LAB_NAME:-$(1)}; trap '$(LAB) down' EXIT; trap 'exit 130' INT TERM HUP; $(LAB) up && $(2)

.PHONY: build demo image test test-vm lint conformance startup-time
.NOTPARALLEL:

build:
	tests/lab/prerequisites build
	cargo build --locked

demo: build
	tests/lab/demo

image:
	tests/lab/prerequisites image
	cargo build --locked --release --bin proxy-rs
	proxy-rs/image/archive $${CARGO_TARGET_DIR:-target}/release/proxy-rs $${CARGO_TARGET_DIR:-target}/proxy-rs.oci.tar $(IMAGE)

test: build
	tests/lab/prerequisites image
	$(LAB) setup-storage
	cargo test --locked --no-run $(TESTS)
	$(call with_lab,test,cargo test --locked --no-fail-fast $(TESTS))

test-vm: build
	$(LAB) setup-vm
	$(call with_lab,test-vm,cargo test --locked --test machine)

lint:
	tests/lab/prerequisites lint
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	grep -rlE '^#(!.*\b(ba)?sh$$| shellcheck shell=)' .ci */ --exclude-dir=target | xargs shellcheck
	tests/lab/prerequisites run cargo-deny --locked check licenses sources bans
	for chart in $$(find . -name target -prune -o -name Chart.yaml -printf '%h\n'); do \
	  tests/lab/prerequisites run helm lint --strict $$chart || exit; \
	done

# FOCUS and SKIP are regular expressions on the tests' names. See docs/conformance.md.
conformance: build
	$(LAB) setup
	tests/conformance/run --build
	$(call with_lab,conformance,tests/conformance/run)

startup-time: build
	$(call with_lab,startup-time,$${CARGO_TARGET_DIR:-target}/debug/startup-time)
