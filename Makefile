# Each target installs what it needs, so it wants root on Debian or Ubuntu. See docs/testing.md.

LAB := tests/lab/lab
# `make test DAEMONS=upstream` runs the same tests on Kubernetes' own kubelet and kube-proxy.
export DAEMONS ?= ours
# Arguments for `cargo test`, such as TESTS='--test pods probes'.
TESTS ?=

# Runs a command with a fresh lab of the given name, and takes the lab down however the command ends.
with_lab = export LAB_NAME=$${LAB_NAME:-$(1)}; trap '$(LAB) down' EXIT; trap 'exit 130' INT TERM HUP; $(LAB) up && $(2)

TARGET := $${CARGO_TARGET_DIR:-target}
# What `make dist` and `make image` build for.
ARCHITECTURES ?= amd64 arm64
release_folder = $$(bash -c 'source dist/architectures.sh; release_folder "$$@"' - $(TARGET) $(1))

.PHONY: build release releases demo dist image test test-arm test-vm test-dist test-kind test-upgrade verify soak compare fuzz lint conformance startup-time bench
.NOTPARALLEL:

# The tests' own programs are always of the debug build.
build: $(if $(filter release,$(LAB_PROFILE)),release)
	tests/lab/prerequisites build
	cargo build --locked

demo: build
	tests/lab/demo

release:
	tests/lab/prerequisites build
	cargo build --locked --release --package kubelet-rs --package proxy-rs

# This machine's build is always made, since the shell completions come from it.
releases: release
	tests/lab/prerequisites release $(ARCHITECTURES)
	for architecture in $(ARCHITECTURES); do \
	  dist/cargo $$architecture build --locked --release --package kubelet-rs --package proxy-rs || exit; \
	done

dist: releases
	tests/lab/prerequisites dist
	dist/build $(TARGET) $(ARCHITECTURES)

image: releases
	tests/lab/prerequisites image
	IMAGE=$(IMAGE) proxy-rs/image/archive $(TARGET)/proxy-rs.oci.tar \
	  $(foreach architecture,$(ARCHITECTURES),$(architecture)=$(call release_folder,$(architecture))/proxy-rs)

test: build
	tests/lab/prerequisites image
	$(LAB) setup-storage
	$(LAB) setup-runtimes
	cargo test --locked --no-run $(TESTS)
	$(call with_lab,test,$(if $(TESTS),cargo test --locked --no-fail-fast $(TESTS),tests/run))

test-vm: build
	$(LAB) setup-storage
	$(LAB) setup-runtimes
	$(LAB) setup-vm
	export PATIENCE=900; $(call with_lab,test-vm,cargo test --locked --test machine -- --test-threads 2)

test-arm: build dist image
	$(LAB) setup-arm
	tests/lab/prerequisites run dist/cargo arm64 test --locked --lib --package component --package kubelet-rs --package proxy-rs
	export NODES=1; $(call with_lab,test-arm,tests/arm/run)

test-dist: build dist
	$(LAB) setup-old-nft
	$(LAB) setup-rpm
	$(call with_lab,test-dist,cargo test --locked --test packages)

test-kind: dist image
	tests/kind/run

test-upgrade: build
	$(LAB) setup-storage
	tests/upgrade/build-releases
	export NODES=1; $(call with_lab,test-upgrade,cargo test --locked --test upgrade)

# PARTS chooses some, such as PARTS='upgrade kind'. A part that has passed on the same files is not run again.
verify:
	tests/verify/self-test
	tests/verify/run $(PARTS)

soak: build
	PROPTEST_RNG_SEED=$$(date +%s) PROPTEST_CASES=2000 cargo test --locked --lib histories
	$(call with_lab,soak,for seed in 1 2 3 4 5; do SEED=$$seed KILLS=40 STRIDE=5 cargo test --locked --test faults || exit; done && \
	  ROUNDS=20 cargo test --locked --test proxy transactions && \
	  JOB_PODS=500 cargo test --locked --test resources short_job_pods && cargo test --locked --test soak -- --nocapture)

# SEED, PODS, HISTORIES and SERVICES choose the work. See docs/testing.md.
compare: build
	$(LAB) setup-storage
	export PROXY=none NODES=1; $(call with_lab,compare,cargo run --locked --quiet --bin compare)

# What it finds is left in fuzz/artifacts. Sanitizers need a nightly compiler, and these parsers have no unsafe code.
FUZZ_SECONDS ?= 60
fuzz:
	tests/lab/prerequisites fuzz
	for parser in $$(ls fuzz/inputs); do \
	  corpus=$(TARGET)/corpus/$$parser; mkdir -p $$corpus; \
	  PARSER=$$parser tests/lab/prerequisites run cargo fuzz run --dev --sanitizer none --features libfuzzer fuzz \
	    $$corpus fuzz/inputs/$$parser -- -max_total_time=$(FUZZ_SECONDS) -timeout=10 -rss_limit_mb=500 || exit; \
	done

# --all-targets leaves out the tests that `make test` does not run.
lint:
	tests/lab/prerequisites lint
	cargo fmt --check
	cargo clippy --locked --all-targets --all-features -- -D warnings
	cargo clippy --locked --test '*' --all-features -- -D warnings
	grep -rlE '^#(!.*\b(ba)?sh$$| shellcheck shell=)' .ci */ --exclude-dir=target | xargs shellcheck
	tests/lab/prerequisites run actionlint .github/workflows/*
	tests/lab/prerequisites run cargo-deny --locked check licenses sources bans
	for chart in $$(find . -name target -prune -o -name Chart.yaml -printf '%h\n'); do \
	  tests/lab/prerequisites run helm lint --strict $$chart || exit; \
	done

# FOCUS and SKIP are regular expressions on the tests' names. See docs/conformance.md.
SUITES ?= cluster $(if $(FOCUS),,$(if $(KUBERNETES)$(LAB_RELEASE)$(MATCHING_SUITE),node))
conformance: build
	$(LAB) setup
	$(if $(CONTAINERD),$(LAB) setup-runtimes)
	tests/conformance/run --build
	status=0; for suite in $(SUITES); do \
	  (export SUITE=$$suite; [ $$suite != node ] || export NODES=1; $(call with_lab,conformance,tests/conformance/run)) || status=1; \
	done; exit $$status

startup-time: build
	$(call with_lab,startup-time,cargo run --locked --quiet --bin bench startup)

# See docs/performance.md.
BENCH ?= cold kubelet=100 pods=10 pods=250 paths endpoints=5000 proxy=100 proxy=1000 proxy=10000
bench: build release
	export LAB_PROFILE=release PROXY=none NODES=1; $(call with_lab,bench,cargo run --locked --quiet --bin bench $(BENCH))
