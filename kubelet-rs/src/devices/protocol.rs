//! The device plugin API, generated from `proto/device_plugin.proto`.

use crate::grpc;

grpc::generated_module!(v1beta1, "v1beta1");

pub(super) use self::v1beta1::*;

pub(super) const VERSION: &str = "v1beta1";
/// The `health` of a device that may be allocated. Any other value means unhealthy.
pub(super) const HEALTHY: &str = "Healthy";
