# A kind node whose kubelet is kubelet-rs. After `make dist`:
#
#   docker build -t kubelet-rs-node -f kind/Dockerfile target/dist
#   kind create cluster --image kubelet-rs-node
ARG BASE=kindest/node:v1.34.0
FROM $BASE
ADD kubelet-rs_*.tar.gz /
RUN ln -f /usr/bin/kubelet-rs /usr/bin/kubelet
