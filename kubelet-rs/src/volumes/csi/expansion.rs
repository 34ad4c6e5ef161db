//! The node's part in growing a volume: once the PersistentVolume is larger, the driver grows its file system.

use component::Api;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::{Value, json};
use tonic::Code;

use super::driver::Driver;
use super::protocol::{CapacityRange, Expand};
use super::secrets::DriverSecret;
use crate::quantity::{self, Quantity, ResourceList};
use crate::volumes::error::Error;
use crate::volumes::job::Job;
use crate::volumes::persistent::{get_claim, get_volume};

const STORAGE: &str = "storage";
const RESIZE_CONDITIONS: [&str; 4] = [
    "Resizing",
    "FileSystemResizePending",
    "ControllerResizeError",
    "NodeResizeError",
];

pub(super) struct Expansion {
    claim: String,
    /// The size on this node. The claim's status may be ahead of it, when several nodes share the volume.
    size: Option<i64>,
}

impl Expansion {
    pub(super) fn new(claim: &str) -> Self {
        Self {
            claim: claim.to_owned(),
            size: None,
        }
    }

    /// A failure is an event only: the volume still works at its old size.
    pub(super) async fn check(
        &mut self,
        job: &Job,
        driver: &Driver,
        volume: &str,
        request: Expand,
    ) {
        let recorder = &job.node.context.recorder;
        match self.grow(job, driver, volume, request).await {
            Ok(true) => {
                let message =
                    format!("MountVolume.NodeExpandVolume succeeded for volume {volume:?}");
                recorder.normal(&job.pod(), "FileSystemResizeSuccessful", message);
            }
            Ok(false) | Err(Error::Stopped) => {}
            Err(error @ Error::Api { .. }) => {
                tracing::debug!(volume, "cannot check for a new size: {error}")
            }
            Err(error) => {
                let message =
                    format!("MountVolume.NodeExpandVolume failed for volume {volume:?} : {error}");
                recorder.warning(&job.pod(), "FileSystemResizeFailed", message);
            }
        }
    }

    async fn grow(
        &mut self,
        job: &Job,
        driver: &Driver,
        volume: &str,
        mut request: Expand,
    ) -> Result<bool, Error> {
        let claim = get_claim(job, &self.claim).await?;
        let status = claim.status.clone().unwrap_or_default();
        let size = *self.size.get_or_insert(storage(status.capacity.as_ref()));
        let requested = claim
            .spec
            .as_ref()
            .and_then(|spec| spec.resources.as_ref()?.requests.as_ref());
        // An older resizer sets no step at all.
        let step = status
            .allocated_resource_statuses
            .as_ref()
            .and_then(|steps| steps.get(STORAGE))
            .map(String::as_str);
        let is_our_turn = matches!(
            step,
            None | Some("NodeResizePending" | "NodeResizeInProgress")
        );
        if !is_our_turn || (step.is_none() && storage(requested) <= size) {
            return Ok(false);
        }
        let spec = get_volume(job, volume).await?.spec.unwrap_or_default();
        let Some(capacity) = spec
            .capacity
            .as_ref()
            .and_then(|capacity| capacity.get(STORAGE))
        else {
            return Ok(false);
        };
        let required_bytes = quantity::amount(STORAGE, capacity);
        if required_bytes <= size {
            return Ok(false);
        }
        if step == Some("NodeResizePending") {
            self.patch(
                job,
                json!({"allocatedResourceStatuses": {STORAGE: "NodeResizeInProgress"}}),
            )
            .await?;
        }
        request.secrets = DriverSecret::read(
            job,
            spec.csi.and_then(|csi| csi.node_expand_secret_ref).as_ref(),
        )
        .await?;
        request.capacity_range = Some(CapacityRange { required_bytes });
        if let Err(error) = driver.call::<()>("NodeExpandVolume", request).await {
            self.patch(job, failed(&error, step.is_some())).await?;
            return Err(error);
        }
        self.patch(job, finished(capacity)).await?;
        self.size = Some(required_bytes);
        Ok(true)
    }

    async fn patch(&self, job: &Job, status: Value) -> Result<(), Error> {
        let patch = |client| async {
            let claims = Api::<PersistentVolumeClaim>::namespaced(client, &job.namespace);
            let patch = json!({"status": status});
            claims.patch_status(&self.claim, &patch).await
        };
        job.request(
            format!("update PersistentVolumeClaim {:?}", self.claim),
            patch,
        )
        .await
        .map(drop)
    }
}

fn storage(list: Option<&ResourceList>) -> i64 {
    quantity::amount_in(list, STORAGE).unwrap_or(0)
}

fn finished(capacity: &Quantity) -> Value {
    let conditions = RESIZE_CONDITIONS.map(|kind| json!({"type": kind, "$patch": "delete"}));
    json!({"capacity": {STORAGE: capacity}, "allocatedResourceStatuses": {STORAGE: null}, "conditions": conditions})
}

fn failed(error: &Error, has_steps: bool) -> Value {
    let mut status = json!({"conditions": [{"type": "NodeResizeError", "status": "True", "message": error.to_string()}]});
    let is_final = |code| {
        matches!(
            code,
            Code::InvalidArgument | Code::OutOfRange | Code::NotFound
        )
    };
    if has_steps && matches!(error, Error::Driver { status, .. } if is_final(status.code())) {
        status["allocatedResourceStatuses"] = json!({STORAGE: "NodeResizeInfeasible"});
    }
    status
}
