//! A Kubernetes Service proxy that replaces kube-proxy.
