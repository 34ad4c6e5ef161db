apiVersion: v2
name: proxy-rs
description: A Kubernetes Service proxy that replaces kube-proxy
version: 0.1.0
appVersion: 0.1.0
keywords: [kube-proxy, ebpf, nftables]
