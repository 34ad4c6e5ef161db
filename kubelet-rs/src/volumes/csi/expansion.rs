//! The node's part in growing a volume: once the PersistentVolume is larger, the driver grows its file system.

use component::Api;
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolumeClaim};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use tonic::Code;

use super::driver::Driver;
use super::protocol::{CapacityRange, Expand};
use super::record::Record;
use super::secrets::DriverSecret;
use crate::events::Severity;
use crate::quantity::{self, Quantity, ResourceList};
use crate::volumes::error::Error;
use crate::volumes::job::Job;
use crate::volumes::persistent::{get_claim, get_volume};

const STORAGE: &str = "storage";
const NODE_NOT_REQUIRED: &str = "volume.kubernetes.io/node-expansion-not-required";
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
        record: &Record,
        request: Expand,
    ) {
        let volume = &record.name;
        let recorder = &job.node.context.recorder;
        match self.grow(job, driver, record, request).await {
            Ok(Some(claim)) => {
                let message =
                    format!("MountVolume.NodeExpandVolume succeeded for volume {volume:?}");
                recorder.normal(&job.pod(), "FileSystemResizeSuccessful", &message);
                recorder.record(
                    claim,
                    Severity::Normal,
                    "FileSystemResizeSuccessful",
                    message,
                );
            }
            Ok(None) | Err(Error::Stopped) => {}
            Err(error @ Error::Api { .. }) => {
                tracing::debug!(volume, "cannot check for a new size: {error}")
            }
            Err(error) => {
                let message =
                    format!("MountVolume.NodeExpandVolume failed for volume {volume:?} : {error}");
                recorder.warning(&job.pod(), "VolumeResizeFailed", message);
            }
        }
    }

    /// The claim, if its volume was grown.
    async fn grow(
        &mut self,
        job: &Job,
        driver: &Driver,
        record: &Record,
        mut request: Expand,
    ) -> Result<Option<ObjectReference>, Error> {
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
            return Ok(None);
        }
        let spec = get_volume(job, &record.name)
            .await?
            .spec
            .unwrap_or_default();
        let Some(capacity) = spec
            .capacity
            .as_ref()
            .and_then(|capacity| capacity.get(STORAGE))
        else {
            return Ok(None);
        };
        let required_bytes = quantity::amount(STORAGE, capacity);
        if required_bytes <= size {
            return Ok(None);
        }
        if step.is_none() && !needs_node_without_a_step(&claim, required_bytes) {
            return Ok(None);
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
        let lock = job.unless_stopped(job.node.drivers.lock(record)).await?;
        let outcome = driver.call::<()>("NodeExpandVolume", request).await;
        drop(lock);
        if let Err(error) = outcome {
            self.patch(job, failed(&error, step.is_some())).await?;
            return Err(error);
        }
        self.patch(job, finished(capacity)).await?;
        self.size = Some(required_bytes);
        Ok(Some(claim.object_ref(&())))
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

/// As upstream's `runPreCheck`, for a claim whose status names no step.
fn needs_node_without_a_step(claim: &PersistentVolumeClaim, required_bytes: i64) -> bool {
    let status = claim.status.clone().unwrap_or_default();
    if storage(status.capacity.as_ref()) < required_bytes {
        // Only an older resizer leaves the rest to the node without saying so.
        return status.allocated_resources.is_none();
    }
    // The controller has done it all, or else another node has done its own part of a shared volume.
    let mut modes = claim
        .spec
        .iter()
        .flat_map(|spec| spec.access_modes.iter().flatten());
    modes.any(|mode| mode == "ReadWriteMany")
        && !claim.annotations().contains_key(NODE_NOT_REQUIRED)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_expands_nothing_where_the_controller_has_said_that_it_need_not() {
        let is_needed = |mode: &str, annotations: Value, status: Value| {
            let claim = json!({"metadata": {"annotations": annotations}, "spec": {"accessModes": [mode]}, "status": status});
            needs_node_without_a_step(&serde_json::from_value(claim).unwrap(), 2)
        };
        let grown = || json!({"capacity": {STORAGE: "2"}});
        assert!(!is_needed("ReadWriteOnce", json!({}), grown()));
        assert!(!is_needed(
            "ReadWriteMany",
            json!({NODE_NOT_REQUIRED: "true"}),
            grown()
        ));
        assert!(is_needed("ReadWriteMany", json!({}), grown()));
        assert!(is_needed(
            "ReadWriteOnce",
            json!({}),
            json!({"capacity": {STORAGE: "1"}})
        ));
    }
}
