# shellcheck shell=bash disable=SC2154  # `run` gives its names
# Runs e2e_node.test on the only node of the lab, against the kubelet that is already there.

NODE_DIRECTORY=/var/tmp/node-suite

# The suite reads the read-only port, puts static pods in kubeadm's directory, and expects no cgroup root.
# Its serial tests rewrite ./kubelet-config, and use sudo to kill and start a unit whose name begins with "kubelet-".
# One replaces the client CA, so the kubelet lets anyone in, as the one that the suite starts itself does.
prepare_node() {
  [[ $(<"$STATE/shared-nodes") == node1 ]] || die "the node suite needs a lab of one node"
  hub kubectl create serviceaccount node-suite --dry-run=client -o yaml | quietly hub kubectl apply -f -
  hub kubectl create clusterrolebinding node-suite --clusterrole cluster-admin --serviceaccount default:node-suite \
    --dry-run=client -o yaml | quietly hub kubectl apply -f -
  on_node node1 sh -ec "rm -rf $NODE_DIRECTORY; mkdir -p $NODE_DIRECTORY /etc/kubernetes/manifests
    echo 'os: Linux' >$NODE_DIRECTORY/any-system.yaml
    sed '/^cgroupRoot:/d; /^readOnlyPort:/d; \$a readOnlyPort: 10255' /var/lib/kubelet/config.yaml >$NODE_DIRECTORY/kubelet-config
    sed -i 's/^KUBELET_EXTRA_ARGS=/&--anonymous-auth --authorization-mode=AlwaysAllow /' /etc/default/kubelet
    systemctl cat kubelet | sed 's#/var/lib/kubelet/config.yaml#$NODE_DIRECTORY/kubelet-config#; s/^Restart=.*/RemainAfterExit=yes/' \\
      >/etc/systemd/system/kubelet-e2e.service
    ln -sf /usr/bin/env /usr/local/bin/sudo
    systemctl daemon-reload; systemctl stop kubelet; systemctl restart kubelet-e2e"
  tar -C "$suite/bin" -c ginkgo e2e_node.test | on_node node1 tar -xC "$NODE_DIRECTORY"
  await hub kubectl get --raw /api/v1/nodes/node1/proxy/configz
}

# The tests that it shares with e2e.test are left to that.
run_node_suite() {
  on_node node1 env -C "$NODE_DIRECTORY" ./ginkgo -nodes "${JOBS:-8}" -no-color -timeout 3h -focus "$focus" -skip "$skip" \
    -skip-file test/e2e/common/ ./e2e_node.test -- --start-services=false --prepull-images=false --dns-domain cluster.local \
    --host "$(hub kubectl config view -o 'jsonpath={.clusters[0].cluster.server}')" --node-name node1 \
    --bearer-token "$(hub kubectl create token node-suite --duration 12h)" --dump-logs-on-failure=false \
    --system-spec-file "$NODE_DIRECTORY/any-system.yaml" --report-dir "$NODE_DIRECTORY/report" || true
  on_node node1 tar -C "$NODE_DIRECTORY/report" -c . | tar -xC "$report"
}
