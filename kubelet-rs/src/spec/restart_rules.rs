//! A container's `restartPolicyRules`.

use k8s_openapi::api::core::v1::{Container, ContainerRestartRule, Pod};

use super::pod::PodExt;
use super::pod_fields::{ExitCodesOperator, RestartAction};

/// The action of the first rule that matches. With none, the container's restart policy decides.
pub(crate) fn action_on_exit(container: &Container, exit_code: i32) -> Option<RestartAction> {
    let mut rules = container.restart_policy_rules.iter().flatten();
    RestartAction::parse(&rules.find(|rule| matches(rule, exit_code))?.action)
}

fn matches(rule: &ContainerRestartRule, exit_code: i32) -> bool {
    rule.exit_codes.as_ref().is_some_and(|codes| {
        let is_listed = codes.values.iter().flatten().any(|code| *code == exit_code);
        match ExitCodesOperator::parse(&codes.operator) {
            Some(ExitCodesOperator::In) => is_listed,
            Some(ExitCodesOperator::NotIn) => !is_listed,
            None => false,
        }
    })
}

pub(crate) fn may_restart_all_containers(pod: &Pod) -> bool {
    pod.init_and_regular_containers()
        .flat_map(|container| container.restart_policy_rules.iter().flatten())
        .any(|rule| RestartAction::parse(&rule.action) == Some(RestartAction::RestartAllContainers))
}
