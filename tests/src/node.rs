//! Nodes: the shared ones, which tests must not disturb, and throwaway ones, which they may.

use std::fmt::Display;
use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::path::Path;
use std::process::Command;
use std::thread;

use nix::sched::{CloneFlags, setns};
use serde_json::Value;

use crate::command::run_with_handshake;
use crate::{Daemon, ObjectExt, Output, api, eventually, lab, pod_manifest, run, wait_for, yaml};

const CLOCK_TICKS_PER_SECOND: f64 = 100.0;

/// A node of the lab: its Node object, and a root shell on it.
#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
}

impl Node {
    pub fn named(name: &str) -> Self {
        Self { name: name.into() }
    }

    /// The nodes that `lab up` started: `node1`, `node2` and so on.
    pub fn shared() -> Vec<Self> {
        lab::read_state_file("shared-nodes")
            .lines()
            .map(Self::named)
            .collect()
    }

    /// The N in the name `nodeN`. The node's pods are in `10.244.N.0/24` and `fd00:244:0:N::/64`.
    pub fn number(&self) -> u8 {
        self.name
            .trim_start_matches("node")
            .parse()
            .expect("a name such as node1")
    }

    pub fn ip(&self) -> IpAddr {
        [172, 30, 0, 10 + self.number()].into()
    }

    pub fn ip6(&self) -> IpAddr {
        format!("fd00:30::{}", 10 + self.number())
            .parse()
            .expect("an IP address")
    }

    /// The Node object, or null if there is none.
    pub fn get(&self) -> Value {
        api::get("Node", "", &self.name)
    }

    #[track_caller]
    pub fn until(&self, what: &str, check: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("{}: {what}", self.name), || {
            Some(self.get()).filter(&check)
        })
    }

    #[track_caller]
    pub fn until_ready(&self) -> Value {
        self.until("ready", |node| node.is("Ready"))
    }

    #[track_caller]
    pub fn until_pressure_ends(&self, condition: &str) {
        self.until(&format!("{condition} to end"), |node| !node.is(condition));
    }

    #[track_caller]
    pub fn patch(&self, change: &str) -> Value {
        api::patch("Node", "", &self.name, &yaml(change))
    }

    /// Fills in a short pod spec as [`pod_manifest`] does, and binds it to this node.
    #[track_caller]
    pub fn spec(&self, spec: impl Display) -> Value {
        let Value::Object(mut pod) = pod_manifest("", &spec.to_string()) else {
            unreachable!("a pod is a map")
        };
        let mut spec = pod["spec"].take();
        spec["metadata"] = pod["metadata"].take();
        spec["nodeName"] = self.name.as_str().into();
        spec
    }

    /// As [`Self::spec`], tolerating all `NoExecute` taints, so that a slow reboot does not get the pod evicted.
    #[track_caller]
    pub fn tolerant_spec(&self, spec: impl Display) -> Value {
        let mut spec = self.spec(spec);
        spec["tolerations"] = crate::json!([{"effect": "NoExecute", "operator": "Exists"}]);
        spec
    }

    /// A command that runs, as root on the node, the program given in its arguments.
    pub fn command(&self) -> Command {
        if Path::new(lab::env_value("STATE"))
            .join(&self.name)
            .join("key")
            .exists()
        {
            let mut over_ssh = lab::command();
            over_ssh.args(["node", &self.name]);
            return over_ssh;
        }
        let mut command = Command::new("nsenter");
        command.args([
            "--all",
            "--root",
            "--wd",
            "--target",
            lab::read_state_file(&format!("{}/pid", self.name)).trim(),
        ]);
        command
            .env_clear()
            .env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin")
            .env("HOME", "/root");
        command
    }

    /// Runs a script with `bash -e`, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).ok()
    }

    pub fn try_sh(&self, script: &str) -> Output {
        run(self.command().args(["bash", "-ec", script]), b"")
    }

    pub(crate) fn exec(&self, container_id: &str, script: &str) -> Output {
        let id = format!("--exec-id=test-{}", fastrand::u64(..));
        // ctr loses the output of a process that exits before ctr has opened its pipe, so the script first waits for a
        // handshake.
        let script = format!("echo; read _\n{script}");
        let ctr = [
            "ctr",
            "--namespace=k8s.io",
            "tasks",
            "exec",
            &id,
            container_id,
            "sh",
            "-c",
            &script,
        ];
        run_with_handshake(self.command().args(ctr))
    }

    /// Writes a file atomically, and creates its parent directories.
    #[track_caller]
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let script = r#"mkdir -p "${0%/*}"; cat >"${0%/*}/.new$$"; mv "${0%/*}/.new$$" "$0""#;
        run(
            self.command().args(["sh", "-ec", script, path]),
            content.as_ref(),
        )
        .ok();
    }

    /// Copies a program that cargo has built to `/usr/local/bin`.
    #[track_caller]
    pub fn install(&self, program: &str) {
        self.write(
            &format!("/usr/local/bin/{program}"),
            std::fs::read(lab::build_path(program)).expect("a built program"),
        );
        self.sh(&format!("chmod +x /usr/local/bin/{program}"));
    }

    /// Runs a subcommand of one of our daemons, and returns its exit code and its answer as JSON.
    #[track_caller]
    pub fn run_json(&self, command: &str) -> (u8, Value) {
        let output = self.sh(&format!("{command} -o json 2>&1 && echo 0 || echo $?"));
        let (answer, code) = output.rsplit_once('\n').expect("an answer");
        (
            code.parse().expect("an exit code"),
            serde_json::from_str(answer).unwrap_or_else(|_| answer.into()),
        )
    }

    /// Waits until the containers, cgroups, mounts, directories and logs of these pods are gone from the node.
    #[track_caller]
    pub fn until_pods_cleaned_up(&self, uids: &[impl AsRef<str>]) {
        eventually("the last traces of the pods to go", || {
            self.pod_leftovers(uids)
                .first()
                .inspect(|trace| println!("still there: {trace}"))
                .is_none()
        });
    }

    /// All that the node still has of these pods: containers, cgroups, mounts, directories and logs.
    pub(crate) fn pod_leftovers(&self, uids: &[impl AsRef<str>]) -> Vec<String> {
        assert!(!uids.is_empty(), "no pods to look for");
        let uids: Vec<_> = uids.iter().map(AsRef::as_ref).collect();
        let all = self.sh("find /sys/fs/cgroup -type d -name '*pod*' 2>/dev/null || true
            find /var/lib/kubelet/pods /var/log/pods /var/log/containers -maxdepth 1 -printf '%p %l\\n' 2>/dev/null || true
            cat /proc/mounts");
        let found = all.replace('_', "-");
        let leftovers = uids
            .iter()
            .flat_map(|uid| found.lines().find(|line| line.contains(uid)));
        let filters = uids.chunks(200).map(|uids| {
            let filters = uids
                .iter()
                .map(|uid| format!(r#" 'labels."io.kubernetes.pod.uid"=={uid}'"#));
            self.sh(&format!(
                "ctr --namespace k8s.io containers list --quiet{}",
                filters.collect::<String>()
            ))
        });
        leftovers
            .map(Into::into)
            .chain(filters.filter(|containers| !containers.is_empty()))
            .collect()
    }

    /// The path at which this process can open a file of the node. Symbolic links on the way must be relative.
    pub fn path_on_host(&self, path: &str) -> String {
        format!(
            "/proc/{}/root{path}",
            lab::read_state_file(&format!("{}/pid", self.name)).trim()
        )
    }

    pub fn exists(&self, path: &str) -> bool {
        run(self.command().args(["test", "-e", path]), b"").says_yes()
    }

    /// Runs code in the node's network namespace. Sockets that it opens stay there.
    pub fn in_netns<T: Send>(&self, code: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!(
            "/run/netns/{}.{}",
            lab::env_value("HUB"),
            self.name
        ))
        .expect("a running node");
        let enter_and_run = || {
            lab::enter_network();
            setns(namespace, CloneFlags::CLONE_NEWNET).expect("root");
            code()
        };
        thread::scope(|scope| scope.spawn(enter_and_run).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Deletes the conntrack entries of connection attempts that came before the Service's rules. kube-proxy's
    /// `iptables` mode keeps them, so a client that reuses such a source port would bypass the Service.
    #[track_caller]
    pub fn clear_syn_sent_conntrack(&self, address: SocketAddr) {
        let ip = address.ip();
        let port = address.port();
        let removal = self.try_sh(&format!(
            "conntrack -D -p tcp --state SYN_SENT -d {ip} --dport {port}"
        ));
        // conntrack also exits with an error when no entry matched, so check its message instead.
        assert!(
            removal.stderr.contains("have been deleted"),
            "{}",
            removal.stderr
        );
    }

    /// A field of `/proc/PID/status` of a unit's main process, such as `VmRSS` in KiB.
    #[track_caller]
    pub fn proc_status_field(&self, unit: &str, field: &str) -> f64 {
        let value = self.sh(&format!(
            "awk '/^{field}:/ {{print $2}}' /proc/$(systemctl show -P MainPID {unit})/status"
        ));
        value.parse().expect("a number")
    }

    /// The CPU time of a unit's main process and of its children that have ended, in steps of 10 ms.
    #[track_caller]
    pub fn cpu_seconds(&self, unit: &str) -> f64 {
        let ticks = self.sh(&format!(
            "awk '{{print $14 + $15 + $16 + $17}}' /proc/$(systemctl show -P MainPID {unit})/stat"
        ));
        ticks.parse::<f64>().expect("a number") / CLOCK_TICKS_PER_SECOND
    }

    /// The kubelet's `/metrics`.
    #[track_caller]
    pub fn metrics(&self) -> String {
        api::get_raw(&format!("/api/v1/nodes/{}/proxy/metrics", self.name))
    }

    /// The lab installs crun under runc's name.
    pub fn has_crun(&self) -> bool {
        self.sh("runc --version").starts_with("crun")
    }

    /// The log of a unit, such as `kubelet` or `kube-proxy`.
    #[track_caller]
    pub fn journal(&self, unit: &str) -> String {
        self.sh(&format!("journalctl --unit {unit} --output cat"))
    }

    /// Swaps the kubelet under the running pods.
    #[track_caller]
    pub fn switch_kubelet(&self, to: Daemon) {
        lab::run_script(&["kubelet", &self.name, to.as_str()]).ok();
    }

    /// Restarts the kubelet with these top-level settings in place of those that it joined with.
    #[track_caller]
    pub fn reconfigure_kubelet(&self, settings: &str) {
        let mut config =
            yaml(&self.sh("cd /var/lib/kubelet; [ -e joined.yaml ] || cp config.yaml joined.yaml; cat joined.yaml"));
        for (name, value) in yaml(settings).as_object().expect("a map of settings") {
            config[name] = value.clone();
        }
        self.write("/var/lib/kubelet/config.yaml", config.to_string());
        self.sh("systemctl restart kubelet");
    }

    /// Call this just before containerd is restarted under a pod. On cgroup v1, under either kubelet, systemd may move a
    /// new sandbox from its devices cgroup to its pod's. runc then lists no process for it, so containerd discards it
    /// at its next start.
    #[track_caller]
    pub fn restore_devices_cgroups(&self) {
        self.sh("[ -d /sys/fs/cgroup/devices ] || exit 0
            for pid in $(pgrep -x pause); do
              cgroup=/sys/fs/cgroup/devices$(sed -n 's/.*:name=systemd://p' /proc/$pid/cgroup)
              mkdir -p $cgroup
              echo $pid >$cgroup/cgroup.procs
            done");
    }

    /// Swaps containerd for version `1.6` or `2` under the running pods. It needs `lab setup-runtimes`.
    #[track_caller]
    pub fn switch_containerd(&self, version: &str) {
        lab::run_script(&["containerd", &self.name, version]).ok();
    }

    /// Adds flags to the kubelet's next start.
    #[track_caller]
    pub fn add_kubelet_flags(&self, flags: &str) {
        self.write(
            "/etc/default/kubelet",
            format!("{} {flags}\n", self.sh("cat /etc/default/kubelet")),
        );
    }

    /// A user namespace may mount `/proc` only where one is wholly visible, and the lab covers parts of the node's.
    #[track_caller]
    pub fn allow_user_namespaces(&self) {
        self.sh("mount --mkdir -t proc proc /run/whole-proc");
    }

    /// Removes the previous proxy's rules and starts this proxy. An empty `mode` means the lab's default.
    #[track_caller]
    pub fn switch_proxy(&self, to: Daemon, mode: &str) {
        lab::run_script(&["proxy", &self.name, to.as_str(), mode]).ok();
    }
}

/// A node for one test alone: tainted, with the lab's kubelet and no proxy. Dropping it destroys it.
pub struct Throwaway(Node);

impl Throwaway {
    /// A node that is ready. `config` is YAML, which may be empty, to merge into its `KubeletConfiguration`.
    #[track_caller]
    pub fn ready(config: &str) -> Self {
        Self::with_kubelet(lab::kubelet(), config)
    }

    /// As [`Self::ready`], with this kubelet whatever the lab's is.
    #[track_caller]
    pub fn with_kubelet(kubelet: Daemon, config: &str) -> Self {
        let node = Self::boot();
        if kubelet != lab::kubelet() {
            node.switch_kubelet(kubelet);
        }
        node.join(config);
        node.until_ready();
        node
    }

    /// As [`Self::ready`], with our kubelet's debug build whatever the lab's profile is. Only that build can inject
    /// faults.
    #[track_caller]
    pub fn with_debug_build(config: &str) -> Self {
        let node = Self::boot();
        let mut switch = lab::command();
        switch.args(["kubelet", &node.name, "ours"]);
        run(switch.env("LAB_PROFILE", "debug"), b"").ok();
        node.join(config);
        node.until_ready();
        node
    }

    /// A machine with containerd, outside the cluster: change its files, then [`Self::join`].
    #[track_caller]
    pub fn boot() -> Self {
        Self(Node::named(&lab::run_script(&["boot"]).ok()))
    }

    /// As [`Self::boot`], but a virtual machine with a kernel of its own. It needs `lab setup-vm`.
    #[track_caller]
    pub fn boot_vm() -> Self {
        Self(Node::named(&lab::run_script(&["boot-vm"]).ok()))
    }

    /// The same with two NUMA nodes, of two CPUs each.
    #[track_caller]
    pub fn boot_numa_vm() -> Self {
        Self(Node::named(&lab::run_script(&["boot-numa-vm"]).ok()))
    }

    /// Runs `kubeadm join`, and does not wait for the node to be ready.
    #[track_caller]
    pub fn join(&self, config: &str) {
        if !config.trim().is_empty() {
            self.write(
                "/etc/kubernetes/patches/kubeletconfiguration+merge.json",
                yaml(config).to_string(),
            );
        }
        lab::run_script(&["join", &self.name]).ok();
    }
}

impl Deref for Throwaway {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0
    }
}

impl Drop for Throwaway {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self
                .try_sh("journalctl -u kubelet -u kube-proxy -u proxy-rs -o cat -n 40 | cut -c-500")
                .stdout;
            println!("--- the daemons of {}\n{log}", self.name);
        }
        let removal = lab::run_script(&["remove", &self.name]);
        if !thread::panicking() {
            removal.ok();
        }
    }
}
