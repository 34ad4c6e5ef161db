# From the repository's root: docker build -f proxy-rs/Dockerfile -t localhost/proxy-rs:0.1.0 .
FROM docker.io/library/rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends clang libbpf-dev iptables netbase
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package proxy-rs && proxy-rs/image/files target/release/proxy-rs /image

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/sbin:/usr/bin
ENTRYPOINT ["/usr/bin/proxy-rs"]
