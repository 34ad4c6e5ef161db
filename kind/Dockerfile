# A kind node whose kubelet is kubelet-rs. After `make dist`:
#
#   docker build -t kubelet-rs-node -f kind/Dockerfile target/dist
#   kind create cluster --image kubelet-rs-node
ARG BASE=kindest/node:v1.34.0
FROM $BASE
COPY kubelet-rs_*.tar.gz /opt/kubelet-rs/
RUN tar -C / -xzf /opt/kubelet-rs/*_"$(dpkg --print-architecture)".tar.gz && rm -r /opt/kubelet-rs && \
    release=$(kubelet --version | cut -d' ' -f2) && kubelet-rs --version --emulated-version="$release" && \
    sed -i "s/^KUBELET_EXTRA_ARGS=/&--emulated-version=$release /" /etc/default/kubelet && \
    ln -f /usr/bin/kubelet-rs /usr/bin/kubelet
