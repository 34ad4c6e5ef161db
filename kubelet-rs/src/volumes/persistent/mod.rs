//! Volumes whose data outlives the pod: PersistentVolumeClaims, and the `local` and `nfs` volume types.

pub(super) mod api;
pub(super) mod block;
pub(super) mod claim;
pub(super) mod local;
pub(super) mod mount_spec;
pub(super) mod nfs;
pub(super) mod shared;
