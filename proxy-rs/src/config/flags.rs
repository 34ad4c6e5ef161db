//! Every flag of kube-proxy, and our own, in one table.

use clap::{Arg, ArgAction, ArgMatches, Command};
use component::{GoDuration, document, flags};
use serde_json::{Value, json};

use Effect::{Ignored, Overrides, Own, Refused, Sets};
use Form::{Duration, Integer, List, Switch, Text};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Text,
    Integer,
    Duration,
    List,
    Switch,
}

#[derive(Clone, Copy)]
enum Effect {
    /// Stands for these fields, unless there is a configuration file.
    Sets(&'static [&'static str]),
    /// Stands for this field, even if there is one.
    Overrides(&'static str),
    /// Has no field.
    Own,
    Ignored,
    Refused,
}

/// Name, form, effect, and help or the reason for having no effect.
type Flag = (&'static str, Form, Effect, &'static str);

const NO_IPVS: &str = "there is no ipvs mode";
const UNBUFFERED: &str = "logs are unbuffered, on standard error";
const ONLY_WATCHES: &str = "the proxy only lists and watches, as JSON";

#[rustfmt::skip]
const FLAGS: &[Flag] = &[
    ("config", Text, Own, "A KubeProxyConfiguration file, which takes the place of most flags"),
    ("cleanup", Switch, Own, "Remove the rules and pins of proxy-rs, and exit"),
    ("init-only", Switch, Own, "Make the kernel settings, mount bpffs if it is needed, and exit"),
    ("version", Switch, Own, "Print the version"),
    ("master", Text, Own, "The API server's URL, in place of the kubeconfig's"),
    ("bpffs", Text, Own, "Where the BPF file system is mounted [default: /sys/fs/bpf]"),
    ("cgroup-root", Text, Own, "Where the node's cgroups are mounted [default: /sys/fs/cgroup]"),
    ("ebpf-max-backends", Integer, Own, "How many backends the socket programs can hold [default: 131072]"),
    ("hostname-override", Text, Overrides("hostnameOverride"), "The Node's name, if it is not the host's"),
    ("v", Integer, Overrides("logging.verbosity"), "Log level: debug lines from 4"),
    ("logging-format", Text, Overrides("logging.format"), "text or json"),
    ("proxy-mode", Text, Sets(&["mode"]), "ebpf, nftables or iptables [default: iptables]"),
    ("kubeconfig", Text, Sets(&["clientConnection.kubeconfig"]), "How to reach the API server, if not as a pod"),
    ("bind-address", Text, Sets(&["bindAddress"]), "The node's primary address, if not the Node's first"),
    ("bind-address-hard-fail", Switch, Sets(&["bindAddressHardFail"]), "Exit if a port is taken, instead of waiting"),
    ("healthz-bind-address", Text, Sets(&["healthzBindAddress"]), "Empty for none [default: 0.0.0.0:10256]"),
    ("metrics-bind-address", Text, Sets(&["metricsBindAddress"]), "Empty for none [default: 127.0.0.1:10249]"),
    ("cluster-cidr", Text, Sets(&["clusterCIDR"]), "The range of all pods' addresses, or one for each family"),
    ("detect-local-mode", Text, Sets(&["detectLocalMode"]), "ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix"),
    ("pod-bridge-interface", Text, Sets(&["detectLocal.bridgeInterface"]), "The pods' bridge"),
    ("pod-interface-name-prefix", Text, Sets(&["detectLocal.interfaceNamePrefix"]), "How the pods' interfaces begin"),
    ("nodeport-addresses", List, Sets(&["nodePortAddresses"]), "The ranges in which node ports are served, or primary"),
    ("masquerade-all", Switch, Sets(&["iptables.masqueradeAll", "nftables.masqueradeAll"]), "Masquerade pods' connections to cluster IPs too"),
    ("iptables-localhost-nodeports", Switch, Sets(&["iptables.localhostNodePorts"]), "Serve node ports on 127.0.0.1, except in nftables mode [default: true]"),
    ("iptables-masquerade-bit", Integer, Sets(&["iptables.masqueradeBit", "nftables.masqueradeBit"]), "The packet mark's bit that asks for masquerading [default: 14]"),
    ("iptables-sync-period", Duration, Sets(&["iptables.syncPeriod", "nftables.syncPeriod"]), "How often the rules are checked [default: 30s]"),
    ("iptables-min-sync-period", Duration, Sets(&["iptables.minSyncPeriod", "nftables.minSyncPeriod"]), "The longest pause after a write [default: 1s]"),
    ("conntrack-max-per-core", Integer, Sets(&["conntrack.maxPerCore"]), "0 leaves the limit alone [default: 32768]"),
    ("conntrack-min", Integer, Sets(&["conntrack.min"]), "The lowest limit on conntrack entries [default: 131072]"),
    ("conntrack-tcp-be-liberal", Switch, Sets(&["conntrack.tcpBeLiberal"]), "Track TCP segments outside the window"),
    ("conntrack-tcp-timeout-established", Duration, Sets(&["conntrack.tcpEstablishedTimeout"]), "0 leaves it alone [default: 24h]"),
    ("conntrack-tcp-timeout-close-wait", Duration, Sets(&["conntrack.tcpCloseWaitTimeout"]), "0 leaves it alone [default: 1h]"),
    ("conntrack-udp-timeout", Duration, Sets(&["conntrack.udpTimeout"]), "For unanswered flows; 0 leaves it alone"),
    ("conntrack-udp-timeout-stream", Duration, Sets(&["conntrack.udpStreamTimeout"]), "For answered flows; 0 leaves it alone"),
    ("oom-score-adj", Integer, Sets(&["oomScoreAdj"]), "From -1000 to 1000 [default: -999]"),
    ("write-config-to", Text, Refused, "use `kubeadm config print init-defaults --component-configs KubeProxyConfiguration`"),
    ("feature-gates", List, Ignored, "the proxy behaves as Kubernetes 1.34 does by default"),
    ("config-sync-period", Duration, Ignored, "watches need no periodic refresh"),
    ("profiling", Switch, Ignored, "there is no Go profiler"),
    ("show-hidden-metrics-for-version", Text, Ignored, "no metric is hidden"),
    ("boot-id-file", Text, Ignored, "the proxy does not use it"),
    ("machine-id-file", Text, Ignored, "the proxy does not use it"),
    ("kube-api-burst", Integer, Ignored, ONLY_WATCHES),
    ("kube-api-qps", Text, Ignored, ONLY_WATCHES),
    ("kube-api-content-type", Text, Ignored, ONLY_WATCHES),
    ("vmodule", List, Ignored, "there is one log level"),
    ("log-flush-frequency", Duration, Ignored, UNBUFFERED),
    ("log-json-info-buffer-size", Text, Ignored, UNBUFFERED),
    ("log-json-split-stream", Switch, Ignored, UNBUFFERED),
    ("log-text-info-buffer-size", Text, Ignored, UNBUFFERED),
    ("log-text-split-stream", Switch, Ignored, UNBUFFERED),
    ("ipvs-exclude-cidrs", List, Ignored, NO_IPVS),
    ("ipvs-min-sync-period", Duration, Ignored, NO_IPVS),
    ("ipvs-scheduler", Text, Ignored, NO_IPVS),
    ("ipvs-strict-arp", Switch, Ignored, NO_IPVS),
    ("ipvs-sync-period", Duration, Ignored, NO_IPVS),
    ("ipvs-tcp-timeout", Duration, Ignored, NO_IPVS),
    ("ipvs-tcpfin-timeout", Duration, Ignored, NO_IPVS),
    ("ipvs-udp-timeout", Duration, Ignored, NO_IPVS),
];

pub(crate) fn command() -> Command {
    Command::new("proxy-rs")
        .about("Sends the traffic of Kubernetes Services to their endpoints, in the place of kube-proxy")
        .args_override_self(true)
        .args(FLAGS.iter().map(argument))
}

pub(super) struct Flags(pub ArgMatches);

impl Flags {
    pub fn get(&self, name: &str) -> Option<Value> {
        let mut values = self.0.get_many::<Value>(name)?;
        let mut value = values.next()?.clone();
        if let Value::Array(items) = &mut value {
            items.extend(values.filter_map(Value::as_array).flatten().cloned());
        }
        Some(value)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name)?
            .as_str()
            .filter(|text| !text.is_empty())
            .map(String::from)
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name) == Some(Value::Bool(true))
    }

    /// Writes the flags that were given into a configuration, and notes those that have no effect.
    pub fn apply(
        &self,
        configuration: &mut Value,
        notices: &mut Vec<String>,
    ) -> Result<(), String> {
        let has_file = self.text("config").is_some();
        for (name, _, effect, reason) in FLAGS {
            let Some(value) = self.get(name) else {
                continue;
            };
            let mut set = |field: &str| {
                document::merge(
                    configuration,
                    field
                        .rsplit('.')
                        .fold(value.clone(), |inner, key| json!({key: inner})),
                );
            };
            match effect {
                Sets(_) if has_file => {
                    notices.push(format!("--{name} has no effect beside --config"))
                }
                Sets(fields) => fields.iter().copied().for_each(set),
                Overrides(_) if value == "" => {}
                Overrides(field) => set(field),
                Own => {}
                Ignored => notices.push(format!("--{name} has no effect: {reason}")),
                Refused => return Err(format!("--{name} is not supported: {reason}")),
            }
        }
        Ok(())
    }
}

/// The names of the fields that have an effect.
pub(super) fn fields() -> impl Iterator<Item = &'static str> {
    FLAGS.iter().flat_map(|(_, _, effect, _)| match effect {
        Sets(fields) => fields.to_vec(),
        Overrides(field) => vec![*field],
        Own | Ignored | Refused => Vec::new(),
    })
}

fn argument(&(name, form, effect, help): &Flag) -> Arg {
    let argument = Arg::new(name)
        .long(name)
        .short((name == "v").then_some('v'))
        .help(help);
    let argument = argument
        .hide(matches!(effect, Ignored | Refused))
        .value_parser(move |text: &str| parse(form, text));
    match form {
        Switch => argument
            .value_name("BOOLEAN")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true"),
        Integer => argument.value_name("NUMBER").allow_negative_numbers(true),
        Duration => argument.value_name("DURATION"),
        List => argument.value_name("LIST").action(ArgAction::Append),
        Text => argument.value_name("TEXT"),
    }
}

fn parse(form: Form, text: &str) -> Result<Value, String> {
    match form {
        Text => Ok(text.into()),
        Integer => text
            .parse::<i32>()
            .map(Value::from)
            .map_err(|error| error.to_string()),
        Duration => text
            .parse::<GoDuration>()
            .map(|_| text.into())
            .map_err(|error| error.to_string()),
        List => Ok(flags::list(text).collect()),
        Switch => flags::boolean(text).map(Value::from),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_the_table() {
        let row = |(name, _, effect, note): &Flag| {
            let (fields, support) = match effect {
                Sets(fields) => (fields.to_vec(), "honoured"),
                Overrides(field) => (vec![*field], "honoured"),
                Own => (Vec::new(), "honoured"),
                Ignored => (Vec::new(), "no effect"),
                Refused => (Vec::new(), "refused"),
            };
            let fields: Vec<_> = fields.iter().map(|field| format!("`{field}`")).collect();
            format!(
                "| `--{name}` | {} | {support} | {note} |\n",
                fields.join(", ")
            )
        };
        let page = format!(
            "# The proxy's settings\n\nGenerated from `proxy-rs/src/config/flags.rs` by `UPDATE_DOCS=1 cargo test --lib`.\n\n\
             | Flag | Field | Support | Note |\n|---|---|---|---|\n{}\nThese fields have no effect: `{}`.\n",
            FLAGS.iter().map(row).collect::<String>(),
            crate::config::file::IGNORED.join("`, `")
        );
        let path = "../docs/proxy-settings.md";
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(path, &page).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == page,
            "run the tests with UPDATE_DOCS=1"
        );
    }
}
