//! Which kind of volume a pod's `Volume` or a PersistentVolume is.
//!
//! Both types are destructured in full, as is each source where it is used, so that a new field stops the build.

use k8s_openapi::api::core::v1::{
    AWSElasticBlockStoreVolumeSource, AzureDiskVolumeSource, AzureFilePersistentVolumeSource,
    AzureFileVolumeSource, CSIPersistentVolumeSource, CSIVolumeSource,
    CinderPersistentVolumeSource, CinderVolumeSource, ConfigMapVolumeSource,
    DownwardAPIVolumeSource, EmptyDirVolumeSource, EphemeralVolumeSource,
    GCEPersistentDiskVolumeSource, HostPathVolumeSource, LocalVolumeSource, NFSVolumeSource,
    PersistentVolumeClaimVolumeSource, PersistentVolumeSpec, PortworxVolumeSource,
    ProjectedVolumeSource, SecretVolumeSource, Volume, VsphereVirtualDiskVolumeSource,
};

pub(super) enum VolumeKind<'a> {
    EmptyDir(&'a EmptyDirVolumeSource),
    HostPath(&'a HostPathVolumeSource),
    Nfs(&'a NFSVolumeSource),
    Csi(&'a CSIVolumeSource),
    /// The pod's executor pulls it, and the runtime mounts it.
    Image,
    Claim(ClaimSource<'a>),
    Projection(ProjectionSource<'a>),
    InTree(InTreeSource<'a>),
}

#[derive(Clone, Copy)]
pub(super) enum ClaimSource<'a> {
    Named(&'a PersistentVolumeClaimVolumeSource),
    Ephemeral(&'a EphemeralVolumeSource),
}

#[derive(Clone, Copy)]
pub(super) enum ProjectionSource<'a> {
    ConfigMap(&'a ConfigMapVolumeSource),
    Secret(&'a SecretVolumeSource),
    DownwardApi(&'a DownwardAPIVolumeSource),
    Projected(&'a ProjectedVolumeSource),
}

pub(super) enum PersistentKind<'a> {
    HostPath(&'a HostPathVolumeSource),
    Nfs(&'a NFSVolumeSource),
    Local(&'a LocalVolumeSource),
    Csi(&'a CSIPersistentVolumeSource),
    InTree(InTreeSource<'a>),
}

/// The kinds that CSI migration hands to a driver.
#[derive(Clone, Copy)]
pub(super) enum InTreeSource<'a> {
    AwsEbs(&'a AWSElasticBlockStoreVolumeSource),
    AzureDisk(&'a AzureDiskVolumeSource),
    AzureFile(&'a AzureFileVolumeSource),
    PersistentAzureFile(&'a AzureFilePersistentVolumeSource),
    Cinder(&'a CinderVolumeSource),
    PersistentCinder(&'a CinderPersistentVolumeSource),
    GcePd(&'a GCEPersistentDiskVolumeSource),
    Portworx(&'a PortworxVolumeSource),
    Vsphere(&'a VsphereVirtualDiskVolumeSource),
}

#[derive(Clone, Copy)]
pub(super) enum UnsupportedKind {
    Cephfs,
    Fc,
    FlexVolume,
    Flocker,
    GitRepo,
    Glusterfs,
    Iscsi,
    PhotonPersistentDisk,
    Quobyte,
    Rbd,
    ScaleIo,
    Storageos,
    /// No source is set, because decoding drops one of a later release. It is never a volume that was written with
    /// no source: that has been defaulted to an `emptyDir`.
    Unknown,
    /// Only a static pod's manifest can have this.
    Several,
}

impl<'a> VolumeKind<'a> {
    pub(super) fn of(volume: &'a Volume) -> Result<Self, UnsupportedKind> {
        let Volume {
            name: _,
            aws_elastic_block_store,
            azure_disk,
            azure_file,
            cephfs,
            cinder,
            config_map,
            csi,
            downward_api,
            empty_dir,
            ephemeral,
            fc,
            flex_volume,
            flocker,
            gce_persistent_disk,
            git_repo,
            glusterfs,
            host_path,
            image,
            iscsi,
            nfs,
            persistent_volume_claim,
            photon_persistent_disk,
            portworx_volume,
            projected,
            quobyte,
            rbd,
            scale_io,
            secret,
            storageos,
            vsphere_volume,
        } = volume;
        let claims = [
            persistent_volume_claim.as_ref().map(ClaimSource::Named),
            ephemeral.as_ref().map(ClaimSource::Ephemeral),
        ];
        let projections = [
            config_map.as_ref().map(ProjectionSource::ConfigMap),
            secret.as_ref().map(ProjectionSource::Secret),
            downward_api.as_ref().map(ProjectionSource::DownwardApi),
            projected.as_ref().map(ProjectionSource::Projected),
        ];
        let in_tree = [
            aws_elastic_block_store.as_ref().map(InTreeSource::AwsEbs),
            azure_disk.as_ref().map(InTreeSource::AzureDisk),
            azure_file.as_ref().map(InTreeSource::AzureFile),
            cinder.as_ref().map(InTreeSource::Cinder),
            gce_persistent_disk.as_ref().map(InTreeSource::GcePd),
            portworx_volume.as_ref().map(InTreeSource::Portworx),
            vsphere_volume.as_ref().map(InTreeSource::Vsphere),
        ];
        let others = [
            empty_dir.as_ref().map(Self::EmptyDir),
            image.as_ref().and(Some(Self::Image)),
            host_path.as_ref().map(Self::HostPath),
            nfs.as_ref().map(Self::Nfs),
            csi.as_ref().map(Self::Csi),
        ];
        refuse([
            (cephfs.is_some(), UnsupportedKind::Cephfs),
            (fc.is_some(), UnsupportedKind::Fc),
            (flex_volume.is_some(), UnsupportedKind::FlexVolume),
            (flocker.is_some(), UnsupportedKind::Flocker),
            (git_repo.is_some(), UnsupportedKind::GitRepo),
            (glusterfs.is_some(), UnsupportedKind::Glusterfs),
            (iscsi.is_some(), UnsupportedKind::Iscsi),
            (
                photon_persistent_disk.is_some(),
                UnsupportedKind::PhotonPersistentDisk,
            ),
            (quobyte.is_some(), UnsupportedKind::Quobyte),
            (rbd.is_some(), UnsupportedKind::Rbd),
            (scale_io.is_some(), UnsupportedKind::ScaleIo),
            (storageos.is_some(), UnsupportedKind::Storageos),
        ])?;
        let claims = claims.into_iter().flatten().map(Self::Claim);
        let projections = projections.into_iter().flatten().map(Self::Projection);
        let in_tree = in_tree.into_iter().flatten().map(Self::InTree);
        let others = others.into_iter().flatten();
        only_source(others.chain(claims).chain(projections).chain(in_tree))
    }
}

impl<'a> PersistentKind<'a> {
    pub(super) fn of(spec: &'a PersistentVolumeSpec) -> Result<Self, UnsupportedKind> {
        let PersistentVolumeSpec {
            // `ClaimMounter` reads these, for every kind.
            access_modes: _,
            claim_ref: _,
            mount_options: _,
            node_affinity: _,
            volume_mode: _,
            // Expansion reads this.
            capacity: _,
            // These are for controllers.
            persistent_volume_reclaim_policy: _,
            storage_class_name: _,
            volume_attributes_class_name: _,
            aws_elastic_block_store,
            azure_disk,
            azure_file,
            cephfs,
            cinder,
            csi,
            fc,
            flex_volume,
            flocker,
            gce_persistent_disk,
            glusterfs,
            host_path,
            iscsi,
            local,
            nfs,
            photon_persistent_disk,
            portworx_volume,
            quobyte,
            rbd,
            scale_io,
            storageos,
            vsphere_volume,
        } = spec;
        refuse([
            (cephfs.is_some(), UnsupportedKind::Cephfs),
            (fc.is_some(), UnsupportedKind::Fc),
            (flex_volume.is_some(), UnsupportedKind::FlexVolume),
            (flocker.is_some(), UnsupportedKind::Flocker),
            (glusterfs.is_some(), UnsupportedKind::Glusterfs),
            (iscsi.is_some(), UnsupportedKind::Iscsi),
            (
                photon_persistent_disk.is_some(),
                UnsupportedKind::PhotonPersistentDisk,
            ),
            (quobyte.is_some(), UnsupportedKind::Quobyte),
            (rbd.is_some(), UnsupportedKind::Rbd),
            (scale_io.is_some(), UnsupportedKind::ScaleIo),
            (storageos.is_some(), UnsupportedKind::Storageos),
        ])?;
        let in_tree = [
            aws_elastic_block_store.as_ref().map(InTreeSource::AwsEbs),
            azure_disk.as_ref().map(InTreeSource::AzureDisk),
            azure_file.as_ref().map(InTreeSource::PersistentAzureFile),
            cinder.as_ref().map(InTreeSource::PersistentCinder),
            gce_persistent_disk.as_ref().map(InTreeSource::GcePd),
            portworx_volume.as_ref().map(InTreeSource::Portworx),
            vsphere_volume.as_ref().map(InTreeSource::Vsphere),
        ];
        let others = [
            host_path.as_ref().map(Self::HostPath),
            nfs.as_ref().map(Self::Nfs),
            local.as_ref().map(Self::Local),
            csi.as_ref().map(Self::Csi),
        ];
        let in_tree = in_tree.into_iter().flatten().map(Self::InTree);
        only_source(others.into_iter().flatten().chain(in_tree))
    }
}

/// Fails with the first of these kinds whose source is set.
fn refuse(kinds: impl IntoIterator<Item = (bool, UnsupportedKind)>) -> Result<(), UnsupportedKind> {
    match kinds.into_iter().find(|(is_set, _)| *is_set) {
        Some((_, kind)) => Err(kind),
        None => Ok(()),
    }
}

fn only_source<T>(mut sources: impl Iterator<Item = T>) -> Result<T, UnsupportedKind> {
    let source = sources.next().ok_or(UnsupportedKind::Unknown)?;
    match sources.next() {
        Some(_) => Err(UnsupportedKind::Several),
        None => Ok(source),
    }
}
