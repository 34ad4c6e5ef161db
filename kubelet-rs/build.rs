//! Generates the messages, clients and servers of CRI and the plugin protocols from `proto/`.

use std::path::Path;
use std::{env, fs, io};

/// These carry secrets, tokens or registry credentials, so they get no `Debug` that could put them in a log.
const SECRET_MESSAGES: [&str; 5] = [
    ".runtime.v1.AuthConfig",
    ".runtime.v1.PullImageRequest",
    ".csi.v1.NodeStageVolumeRequest",
    ".csi.v1.NodePublishVolumeRequest",
    ".csi.v1.NodeExpandVolumeRequest",
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure()
        .build_transport(false)
        .build_server(false)
        .skip_debug(SECRET_MESSAGES)
        .compile_protos(
            &["proto/cri_runtime.proto", "proto/cri_image.proto"],
            &["proto"],
        )?;
    builder()
        .build_server(false)
        .skip_debug(SECRET_MESSAGES)
        .compile_protos(
            &["proto/csi.proto", "proto/plugin_registration.proto"],
            &["proto"],
        )?;
    builder().compile_protos(&["proto/device_plugin.proto"], &["proto"])?;
    builder().compile_protos(&["proto/dra.proto"], &["proto"])?;
    // Its package has the same name as one of the pod resources API's, so it needs a directory of its own.
    let pods_dir = Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("pods");
    fs::create_dir_all(&pods_dir)?;
    builder()
        .build_client(false)
        .out_dir(pods_dir)
        .compile_protos(&["proto/pods_v1alpha1.proto"], &["proto"])?;
    builder().build_client(false).compile_protos(
        &[
            "proto/pod_resources_v1.proto",
            "proto/pod_resources_v1alpha1.proto",
        ],
        &["proto"],
    )
}

fn builder() -> tonic_prost_build::Builder {
    tonic_prost_build::configure()
        .build_transport(false)
        .btree_map(".")
}
