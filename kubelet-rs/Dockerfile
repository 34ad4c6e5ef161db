# Builds the Linux binary on any system that has Docker. The image only holds it, as /kubelet-rs, for `docker cp`.
# From the repository's root: docker build -f kubelet-rs/Dockerfile -t localhost/kubelet-rs .
FROM docker.io/library/rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libprotobuf-dev protobuf-compiler
WORKDIR /source
COPY . .
RUN cargo build --locked --release --package kubelet-rs

FROM scratch
COPY --from=build /source/target/release/kubelet-rs /
CMD ["/kubelet-rs"]
