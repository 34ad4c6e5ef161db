//! Faults that a test can inject and remove again. Each affects one node only.

use blackbox::*;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    ApiRefuses,
    /// Packets to the API server are dropped, and its side of each connection is closed. Only a client that sends
    /// keep-alives notices.
    ApiCutOff,
    /// As `ApiRefuses`, and both daemons start meanwhile.
    StartWithoutApi,
    ApiThrottles,
    ApiFails,
    ApiIsSlow,
    RuntimeHangs,
    NetworkPluginFails,
    DiskFull,
    DiskReadOnly,
}

impl Fault {
    pub const ALL: [Self; 10] = [
        Self::ApiRefuses,
        Self::ApiCutOff,
        Self::StartWithoutApi,
        Self::ApiThrottles,
        Self::ApiFails,
        Self::ApiIsSlow,
        Self::RuntimeHangs,
        Self::NetworkPluginFails,
        Self::DiskFull,
        Self::DiskReadOnly,
    ];

    pub fn begin(self, test: &Test, node: &Node) {
        match self {
            Self::ApiRefuses => firewall(node, "tcp dport 6443 reject with tcp reset"),
            Self::ApiCutOff => {
                firewall(node, "tcp dport 6443 drop");
                lab::run_script(&[
                    "run",
                    "ss",
                    "--kill",
                    "sport",
                    "=",
                    "6443",
                    "dst",
                    &node.ip().to_string(),
                ])
                .ok();
            }
            Self::StartWithoutApi => {
                Self::ApiRefuses.begin(test, node);
                node.sh("systemctl restart kubelet kube-proxy");
            }
            Self::ApiThrottles => throttle(test, node),
            // Nothing listens on that port of the lab's hub, and nothing has that address of its network.
            Self::ApiFails => intercept_writes(test, node, &format!("{}:9", lab::HUB_IP), "Fail"),
            Self::ApiIsSlow => intercept_writes(test, node, "172.30.0.2", "Ignore"),
            Self::RuntimeHangs => {
                node.sh("systemctl kill --kill-whom main --signal STOP containerd");
            }
            Self::NetworkPluginFails => {
                node.sh("mv /opt/cni/bin/host-local /opt/cni/");
            }
            Self::DiskFull => {
                node.try_sh("cat /dev/zero >/var/lib/kubelet/ballast");
            }
            Self::DiskReadOnly => wait_for("the disk to be idle", || remount(node, "ro")),
        }
    }

    pub fn end(self, test: &Test, node: &Node) {
        match self {
            Self::ApiRefuses | Self::ApiCutOff | Self::StartWithoutApi => {
                node.sh("nft delete table inet fault");
            }
            Self::ApiThrottles => {
                test.delete("FlowSchema", &test.namespace);
                node.sh("systemctl stop seat-holder");
            }
            Self::ApiFails | Self::ApiIsSlow => {
                test.delete("ValidatingWebhookConfiguration", &test.namespace)
            }
            Self::RuntimeHangs => {
                node.sh("systemctl kill --kill-whom main --signal CONT containerd");
            }
            Self::NetworkPluginFails => {
                node.sh("mv /opt/cni/host-local /opt/cni/bin/");
            }
            Self::DiskFull => {
                node.sh("rm /var/lib/kubelet/ballast");
            }
            Self::DiskReadOnly => remount(node, "rw").expect("a writable disk"),
        }
    }
}

fn remount(node: &Node, option: &str) -> Option<()> {
    node.try_sh(&format!("mount -o remount,bind,{option} /var/lib/kubelet"))
        .success
        .then_some(())
}

fn firewall(node: &Node, rule: &str) {
    node.sh(&format!(
        "nft 'add table inet fault; add chain inet fault out {{ type filter hook output priority 0; }}
        add chain inet fault in {{ type filter hook input priority 0; }}
        add rule inet fault out {rule}; add rule inet fault in tcp sport 6443 iifname eth0 drop'"
    ));
}

/// The API server itself answers 429, with `Retry-After`, to a user who has no seats.
fn throttle(test: &Test, node: &Node) {
    test.apply(format!(
        "
        apiVersion: flowcontrol.apiserver.k8s.io/v1
        kind: PriorityLevelConfiguration
        metadata: {{name: $NAMESPACE}}
        spec: {{type: Limited, limited: {{nominalConcurrencyShares: 0, borrowingLimitPercent: 0, limitResponse: {{type: Reject}}}}}}
        ---
        apiVersion: flowcontrol.apiserver.k8s.io/v1
        kind: FlowSchema
        metadata: {{name: $NAMESPACE}}
        spec:
          matchingPrecedence: 2
          priorityLevelConfiguration: {{name: $NAMESPACE}}
          rules:
          - subjects: [{{kind: User, user: {{name: 'system:node:{}'}}}}]
            resourceRules: [{{verbs: ['*'], apiGroups: ['*'], resources: ['*'], namespaces: ['*'], clusterScope: true}}]",
        node.name
    ));
    test.until("FlowSchema", &test.namespace, "in force", |schema| {
        schema.condition("Dangling")["status"] == "False"
    });
    // The API server admits one request at a time even with no seats. Occupy that place with a request whose body never
    // ends.
    node.sh(&format!(
        "systemd-run --collect --unit seat-holder -p Restart=always -p StartLimitIntervalSec=0 \
            curl -sk --http1.1 --cert /var/lib/kubelet/pki/kubelet-client-current.pem --dump-header /run/seat \
            --json '{{' -H 'Content-Length: 2' -H 'Expect: 100-continue' https://{}:6443/api/v1/namespaces/default/events",
        lab::HUB_IP
    ));
    eventually("that request to be let in", || {
        node.try_sh("grep '100 Continue' /run/seat").success
    });
}

/// Sends the node's writes to an unreachable webhook. The API server then answers 500 or goes on, depending on the
/// failure `policy`.
fn intercept_writes(test: &Test, node: &Node, webhook: &str, policy: &str) {
    test.apply(format!(
        "
        apiVersion: admissionregistration.k8s.io/v1
        kind: ValidatingWebhookConfiguration
        metadata: {{name: $NAMESPACE}}
        webhooks:
        - name: fault.example.com
          admissionReviewVersions: [v1]
          sideEffects: None
          clientConfig: {{url: 'https://{webhook}'}}
          failurePolicy: {policy}
          timeoutSeconds: 3
          rules: [{{operations: ['*'], apiGroups: ['*'], apiVersions: ['*'], resources: ['*/*']}}]
          matchConditions: [{{name: node, expression: \"request.userInfo.username == 'system:node:{}'\"}}]",
        node.name
    ));
}
