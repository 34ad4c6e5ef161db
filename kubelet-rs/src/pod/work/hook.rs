//! `postStart` and `preStop` hooks. Their callers bound them.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, HTTPGetAction, LifecycleHandler};

use super::Worker;
use crate::probes::http::Get;
use crate::spec::PodExt;

impl Worker {
    /// Whether it succeeded. A failure's event says no more than that, since a hook's output may hold secrets.
    pub(super) async fn run_hook(
        &self,
        container: &Arc<Container>,
        id: &str,
        kind: &str,
        hook: &LifecycleHandler,
    ) -> bool {
        let outcome = match hook {
            LifecycleHandler {
                exec: Some(action), ..
            } => {
                self.exec_hook(id, action.command.clone().unwrap_or_default())
                    .await
            }
            LifecycleHandler {
                http_get: Some(action),
                ..
            } => Box::pin(self.http_hook(container, id, action)).await,
            LifecycleHandler {
                sleep: Some(action),
                ..
            } => {
                tokio::time::sleep(Duration::from_secs(action.seconds.unsigned_abs())).await;
                Ok(())
            }
            LifecycleHandler {
                exec: None,
                http_get: None,
                sleep: None,
                tcp_socket: _,
            } => Err("a hook must be exec, httpGet or sleep".to_owned()),
        };
        if let Err(problem) = &outcome {
            tracing::info!(
                pod = self.pod.log_name(),
                container = container.name,
                problem,
                "a {kind} hook failed"
            );
            self.warning(
                &container.name,
                &format!("Failed{kind}Hook"),
                format!("{kind}Hook failed"),
            );
        }
        outcome.is_ok()
    }

    async fn exec_hook(&self, id: &str, command: Vec<String>) -> Result<(), String> {
        match self
            .context
            .runtime
            .exec_sync(id, command, None)
            .await
            .map_err(|error| error.to_string())?
            .exit_code
        {
            0 => Ok(()),
            code => Err(format!("its command exited with {code}")),
        }
    }

    /// Any answer counts as success, as it does upstream.
    async fn http_hook(
        &self,
        container: &Arc<Container>,
        id: &str,
        action: &HTTPGetAction,
    ) -> Result<(), String> {
        let get = Get::new(&self.target(container, id), action, "kube-lifecycle/1.34")?;
        let error = match get.send().await {
            Ok(reply) => {
                // A server may send its headers first and do the hook's work after them.
                reply.body().await.ok();
                return Ok(());
            }
            Err(error) => error,
        };
        // Old kubelets ignored a hook's scheme, and there are manifests that rely on it.
        if error.is_plain_text_answer()
            && let Some(plain) = get.in_plain_text()
            && plain.send().await.is_ok()
        {
            let message = format!(
                "request to HTTPS lifecycle hook {} got HTTP response, retry with HTTP succeeded",
                get.url.authority()
            );
            self.context
                .recorder
                .warning(&self.pod, "LifecycleHTTPFallback", message);
            return Ok(());
        }
        Err(format!("Get \"{}\": {error}", get.url))
    }
}
