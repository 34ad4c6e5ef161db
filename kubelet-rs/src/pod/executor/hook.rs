//! Runs `postStart` and `preStop` hooks. A hook has no timeout here, so the caller has to cancel it.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, HTTPGetAction, LifecycleHandler};

use super::Executor;
use super::error::HookError;
use crate::ids::ContainerId;
use crate::probes::http::HttpGetRequest;
use crate::spec::api_values::EventReason;

const PROGRAM: &str = "kube-lifecycle";

/// The variants' names appear in events and in the log.
#[derive(Clone, Copy, Debug)]
pub(super) enum Hook {
    PostStart,
    PreStop,
}

impl Hook {
    fn handler_of(self, container: &Container) -> Option<&LifecycleHandler> {
        let lifecycle = container.lifecycle.as_ref()?;
        match self {
            Self::PostStart => lifecycle.post_start.as_ref(),
            Self::PreStop => lifecycle.pre_stop.as_ref(),
        }
    }

    fn failure_reason(self) -> EventReason {
        match self {
            Self::PostStart => EventReason::FailedPostStartHook,
            Self::PreStop => EventReason::FailedPreStopHook,
        }
    }
}

impl Executor {
    /// Runs the hook if the container has it, and returns false if it failed.
    ///
    /// The event about a failure gives no details, since a hook's output may contain secrets.
    pub(super) async fn run_hook(
        &self,
        hook: Hook,
        container: &Arc<Container>,
        id: &ContainerId,
    ) -> bool {
        let Some(handler) = hook.handler_of(container) else {
            return true;
        };
        let Err(error) = self.run_handler(handler, container, id).await else {
            return true;
        };
        let name = &container.name;
        let problem = error.to_string();
        tracing::warn!(container = name, problem, "a {hook:?} hook failed");
        self.container_warning(name, hook.failure_reason(), format!("{hook:?}Hook failed"));
        false
    }

    async fn run_handler(
        &self,
        handler: &LifecycleHandler,
        container: &Arc<Container>,
        id: &ContainerId,
    ) -> Result<(), HookError> {
        let LifecycleHandler {
            exec,
            http_get,
            sleep,
            tcp_socket: _,
        } = handler;
        if let Some(action) = exec {
            self.exec_hook(id, action.command.clone().unwrap_or_default())
                .await
        } else if let Some(action) = http_get {
            Box::pin(self.http_hook(container, id, action)).await
        } else if let Some(action) = sleep {
            tokio::time::sleep(Duration::from_secs(action.seconds.unsigned_abs())).await;
            Ok(())
        } else {
            Err(HookError::UnsupportedHandler)
        }
    }

    async fn exec_hook(&self, id: &ContainerId, command: Vec<String>) -> Result<(), HookError> {
        let response = self.context.runtime.exec_sync(id, command, None).await?;
        match response.exit_code {
            0 => Ok(()),
            code => Err(HookError::ExitCode(code)),
        }
    }

    /// A response with any status code counts as a success, as it does upstream.
    async fn http_hook(
        &self,
        container: &Arc<Container>,
        id: &ContainerId,
        action: &HTTPGetAction,
    ) -> Result<(), HookError> {
        let get = HttpGetRequest::new(&self.probe_target(container, id), action, PROGRAM)?;
        let cause = match get.send().await {
            Ok(response) => {
                // A server may send its headers first and do the hook's work afterwards, so wait for the body.
                response.body().await.ok();
                return Ok(());
            }
            Err(error) => error,
        };
        // Old kubelets ignored a hook's scheme and always used HTTP, and some manifests rely on that.
        if cause.is_non_tls_response()
            && let Some(plain) = get.without_tls()
            && plain.send().await.is_ok()
        {
            let message = format!(
                "request to HTTPS lifecycle hook {} got HTTP response, retry with HTTP succeeded",
                get.url.authority()
            );
            self.pod_warning(EventReason::LifecycleHTTPFallback, message);
            return Ok(());
        }
        Err(HookError::HttpGet {
            url: get.url.to_string(),
            cause,
        })
    }
}
