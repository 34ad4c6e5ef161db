//! How a pod mounts a CSI, local or NFS volume.

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AccessMode {
    ReadWriteOnce,
    ReadOnlyMany,
    ReadWriteMany,
    ReadWriteOncePod,
    /// A mode from a later version of Kubernetes.
    Unknown,
}

impl AccessMode {
    pub(crate) fn parse(name: &str) -> Self {
        match name {
            "ReadWriteOnce" => Self::ReadWriteOnce,
            "ReadOnlyMany" => Self::ReadOnlyMany,
            "ReadWriteMany" => Self::ReadWriteMany,
            "ReadWriteOncePod" => Self::ReadWriteOncePod,
            _ => Self::Unknown,
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct MountSpec {
    /// The volume's name on disk. For a claim it is the PersistentVolume's.
    pub(crate) name: String,
    pub(crate) read_only: bool,
    pub(crate) is_block: bool,
    pub(crate) access_modes: Vec<AccessMode>,
    pub(crate) mount_options: Vec<String>,
    /// For `-o context=`. Only a CSI volume has one.
    pub(crate) selinux_label: Option<String>,
}

impl MountSpec {
    /// For a volume that is defined in the pod's spec, without a PersistentVolume.
    pub(crate) fn inline(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            access_modes: vec![AccessMode::ReadWriteOnce],
            ..Self::default()
        }
    }

    pub(crate) fn has_access_mode(&self, mode: AccessMode) -> bool {
        self.access_modes.contains(&mode)
    }

    /// Also true if only the mount options say so.
    pub(super) fn is_mounted_read_only(&self) -> bool {
        self.options().iter().any(|option| option == "ro")
    }

    /// The options for `mount -o`.
    pub(super) fn options(&self) -> Vec<String> {
        let mut options = self.mount_options.clone();
        if self.read_only {
            options.push("ro".to_owned());
        }
        options
    }
}
