# shellcheck shell=bash disable=SC2154  # `run` gives its names
# Runs e2e_node.test on the only node of the lab, against the kubelet that is already there.

NODE_DIRECTORY=/var/tmp/node-suite

# The settings of the kubelet that the suite would start itself. That one lets anyone in, and has no cgroup root.
node_suite_config() {
  on_node node1 cat /var/lib/kubelet/config.yaml | hub kubectl patch --local -f - --type merge -o yaml -p '{
    "authentication": {"anonymous": {"enabled": true}}, "authorization": {"mode": "AlwaysAllow"}, "readOnlyPort": 10255,
    "cgroupRoot": null, "volumeStatsAggPeriod": "10s",
    "evictionHard": {"memory.available": "100Mi"}, "evictionPressureTransitionPeriod": "30s"}'
}

# Its serial tests rewrite ./kubelet-config, and use sudo to kill and start a unit whose name begins with "kubelet-".
# A user namespace may mount /proc only if one with nothing hidden is there already.
prepare_node() {
  [[ $(<"$STATE/shared-nodes") == node1 ]] || die "the node suite needs a lab of one node"
  push_node_images
  # The API server comes to the kubelet anonymously, and one test has the kubelet ask it for authorization.
  hub kubectl create serviceaccount node-suite --dry-run=client -o yaml | quietly hub kubectl apply -f -
  hub kubectl create clusterrolebinding node-suite --clusterrole cluster-admin --serviceaccount default:node-suite \
    --user system:anonymous --dry-run=client -o yaml | quietly hub kubectl apply -f -
  on_node node1 rm -rf "$NODE_DIRECTORY"
  node_suite_config | put node1 "$NODE_DIRECTORY/kubelet-config"
  on_node node1 sh -ec "mkdir $NODE_DIRECTORY/drop-ins
    echo 'os: Linux' >$NODE_DIRECTORY/any-system.yaml
    sed -i 's#^KUBELET_EXTRA_ARGS=#&--config-dir=$NODE_DIRECTORY/drop-ins --runtime-cgroups=/system.slice/containerd.service #' /etc/default/kubelet
    systemctl cat kubelet | sed 's#/var/lib/kubelet/config.yaml#$NODE_DIRECTORY/kubelet-config#; s/^Restart=.*/RemainAfterExit=yes/' \\
      >/etc/systemd/system/kubelet-e2e.service
    mount --mkdir -t proc proc /run/whole-proc
    ln -sf /usr/bin/env /usr/local/bin/sudo
    systemctl daemon-reload; systemctl stop kubelet; systemctl restart kubelet-e2e"
  tar -C "$suite/bin" -c ginkgo e2e_node.test | on_node node1 tar -xC "$NODE_DIRECTORY"
  await hub kubectl get --raw /api/v1/nodes/node1/proxy/configz
}

# The tests that it shares with e2e.test are left to that.
run_node_suite() {
  on_node node1 env -C "$NODE_DIRECTORY" ./ginkgo -nodes "${JOBS:-8}" -no-color -v -timeout 3h -focus "$focus" -skip "$skip" \
    -skip-file test/e2e/common/ ./e2e_node.test -- --start-services=false --dns-domain cluster.local \
    --config-dir "$NODE_DIRECTORY/drop-ins" \
    --host "$(hub kubectl config view -o 'jsonpath={.clusters[0].cluster.server}')" --node-name node1 \
    --bearer-token "$(hub kubectl create token node-suite --duration 12h)" --dump-logs-on-failure=false \
    --system-spec-file "$NODE_DIRECTORY/any-system.yaml" --report-dir "$NODE_DIRECTORY/report" || true
  on_node node1 tar -C "$NODE_DIRECTORY/report" -c . | tar -xC "$report"
}
