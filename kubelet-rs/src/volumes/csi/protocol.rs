//! The CSI node service, generated from `proto/csi.proto`.

use std::collections::BTreeMap;

use crate::grpc;

grpc::generated_module!(v1, "csi.v1");

pub(crate) use self::v1::node_service_capability::rpc::Type as NodeCapability;
pub(crate) use self::v1::*;

pub(super) type StringMap = BTreeMap<String, String>;

impl NodeGetCapabilitiesResponse {
    pub(super) fn has(&self, wanted: NodeCapability) -> bool {
        self.capabilities
            .iter()
            .filter_map(|capability| capability.rpc.as_ref())
            .any(|rpc| rpc.r#type() == wanted)
    }
}
