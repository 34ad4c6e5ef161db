# shellcheck shell=bash
# The hub: a bridge for the nodes, and beside it etcd, the API server, the controllers, the scheduler and CoreDNS.

# daemon NAME COMMAND...: the lab is short of CPU and not of memory, so Go collects garbage less often.
daemon() { GOGC=400 hub setsid --fork "${@:2}" </dev/null >"$STATE/$1.log" 2>&1; }

make_hub() {
  ip netns add "$HUB"
  hub sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.{all,default}.{send_redirects,rp_filter}=0
  ! dual_stack || hub sysctl -qw net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
  ip -n "$HUB" link set lo up
  # A bridge with no address of its own takes one from its ports, and would change it as nodes come and go.
  ip -n "$HUB" link add br0 address 02:00:00:00:00:01 up type bridge
  ip -n "$HUB" addr add "$HUB_IP/24" dev br0
  ! dual_stack || ip -n "$HUB" addr add "$HUB_IP6/64" dev br0 nodad
}

make_credentials() {
  local user
  render kubeadm.yaml "TOKEN=$TOKEN" "HUB_IP=$HUB_IP" "KUBERNETES=$KUBERNETES" "PKI=$STATE/pki" \
    "POD_CIDRS=$POD_CIDRS" "SERVICE_CIDRS=$SERVICE_CIDRS" >"$STATE/kubeadm.yaml"
  quietly hub kubeadm init phase certs all --config "$STATE/kubeadm.yaml"
  for user in super-admin controller-manager scheduler; do
    quietly hub kubeadm init phase kubeconfig "$user" --config "$STATE/kubeadm.yaml" --kubeconfig-dir "$STATE/conf"
  done
  hub kubeadm kubeconfig user --client-name system:kube-proxy --config "$STATE/kubeadm.yaml" >"$STATE/conf/proxy.conf"
}

# The pod fields that later releases have by default. A gate that is GA may be gone, so it is not named then.
api_server_gates() {
  local gates=()
  case $MINOR_VERSION in
    1.34) gates+=(ContainerRestartRules EnvFiles HostnameOverride ImageVolume MutableCSINodeAllocatableCount) ;&
    1.35) gates+=(DRAExtendedResource ResourceHealthStatus) ;&
    1.36) gates+=(ClusterTrustBundle ClusterTrustBundleProjection PodCertificateRequest) ;;
  esac
  (IFS=, && echo "${gates[*]/%/=true}")
}

scheduler_gates() {
  case $MINOR_VERSION in
    1.34 | 1.35) echo DRAExtendedResource=true ;;
  esac
}

beta_apis() {
  case $MINOR_VERSION in
    1.34) echo certificates.k8s.io/v1alpha1=true,certificates.k8s.io/v1beta1=true ;;
    1.35 | 1.36) echo certificates.k8s.io/v1beta1=true ;;
  esac
}

start_api_server() {
  local pki=$STATE/pki
  local flags=(--kubelet-client-certificate "$pki/apiserver-kubelet-client.crt" --kubelet-client-key "$pki/apiserver-kubelet-client.key")
  # The node suite is written for a control plane that shows the kubelet no certificate, mounts no tokens and sets no taints.
  [[ ${SUITE:-} != node ]] || flags=(--disable-admission-plugins 'ServiceAccount,TaintNodesByCondition')
  daemon apiserver kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$HUB_IP" \
    --service-cluster-ip-range "$SERVICE_CIDRS" --allow-privileged --authorization-mode Node,RBAC \
    --feature-gates "$(api_server_gates)" --runtime-config "$(beta_apis)" \
    --enable-admission-plugins NodeRestriction --enable-bootstrap-token-auth --client-ca-file "$pki/ca.crt" \
    --tls-cert-file "$pki/apiserver.crt" --tls-private-key-file "$pki/apiserver.key" \
    --kubelet-preferred-address-types InternalIP "${flags[@]}" \
    --service-account-issuer https://kubernetes.default.svc.cluster.local \
    --service-account-key-file "$pki/sa.pub" --service-account-signing-key-file "$pki/sa.key"
  await hub curl -fsk "https://$HUB_IP:6443/readyz"
}

start_controllers() {
  local pki=$STATE/pki controllers='*,bootstrapsigner'
  [[ ${SUITE:-} != node ]] || controllers+=,-node-lifecycle-controller
  daemon controller-manager kube-controller-manager --kubeconfig "$STATE/conf/controller-manager.conf" \
    --leader-elect=false --secure-port 0 --use-service-account-credentials --controllers "$controllers" \
    --kube-api-qps 500 --kube-api-burst 500 --flex-volume-plugin-dir "$STATE/flex" \
    --root-ca-file "$pki/ca.crt" --service-account-private-key-file "$pki/sa.key" \
    --cluster-signing-cert-file "$pki/ca.crt" --cluster-signing-key-file "$pki/ca.key"
  daemon scheduler kube-scheduler --kubeconfig "$STATE/conf/scheduler.conf" --leader-elect=false --secure-port 0 \
    --feature-gates "$(scheduler_gates)"
}

allow_joining() {
  local config=$STATE/kubeadm-for-nodes.yaml
  sed /certificatesDir/d "$STATE/kubeadm.yaml" >"$config" # nodes keep theirs in the usual place
  quietly hub kubeadm init phase upload-config kubeadm --config "$config" --kubeconfig "$KUBECONFIG"
  quietly hub kubeadm init phase upload-config kubelet --config "$config" --kubeconfig "$KUBECONFIG"
  quietly hub kubeadm init phase bootstrap-token --config "$config" --kubeconfig "$KUBECONFIG"
}

start_control_plane() {
  make_credentials
  daemon etcd "$ROOTFS/usr/bin/etcd" --data-dir "$STATE/etcd" --unsafe-no-fsync --quota-backend-bytes 8000000000
  start_api_server
  start_controllers
  allow_joining
  render cluster.yaml "HUB_IP=$HUB_IP" | quietly hub kubectl create --validate=false -f -
  render Corefile "KUBECONFIG=$KUBECONFIG" >"$STATE/Corefile"
  daemon dns coredns -conf "$STATE/Corefile"
  # kubeadm join would wait five seconds between its tries for this signature.
  await sh -c "nsenter --net=/run/netns/$HUB curl -fsk \
    https://$HUB_IP:6443/api/v1/namespaces/kube-public/configmaps/cluster-info | grep -q jws-kubeconfig"
}
