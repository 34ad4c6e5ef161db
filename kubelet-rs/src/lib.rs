//! A Kubernetes node agent that replaces the kubelet.
