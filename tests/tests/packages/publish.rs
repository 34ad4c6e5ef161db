//! `dist/publish`, into the lab's private registry. Only GitHub's own program is replaced.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use blackbox::*;

const REGISTRY: &str = "172.30.0.1:5001";
const VERSION: &str = env!("CARGO_PKG_VERSION");

#[test]
fn a_tag_publishes_the_image_the_chart_and_the_files() {
    let scratch = tempfile::tempdir().expect("a directory");
    let write = |name: &str, text: String| {
        let path = scratch.path().join(name);
        fs::write(&path, text).expect("a file");
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).expect("its mode");
    };
    // It checks the files as a user would who has downloaded them.
    write("gh", "#!/bin/bash -e\nmkdir released; cp \"${@:9}\" released; cd released; sha256sum --check SHA256SUMS >../checked".to_owned());
    // The lab's registry has no TLS.
    write(
        "helm",
        format!(
            "#!/bin/sh\n[ $1 = package ] || set -- \"$@\" --plain-http\nexec {}/bin/helm \"$@\"",
            lab::env_value("TOOLS")
        ),
    );
    write(
        "skopeo",
        "#!/bin/sh\nverb=$1; shift\nexec /usr/bin/skopeo $verb --$([ $verb != copy ] || echo dest-)tls-verify=false \"$@\"".to_owned(),
    );
    let sh = |script: String| {
        let script = format!("export PATH=$PWD:$PATH GITHUB_ACTOR=lab GH_TOKEN=secret; {script}");
        let mut command = lab::command();
        command
            .args(["run", "sh", "-ec", &script])
            .current_dir(scratch.path());
        run(&mut command, b"")
    };
    let publish = |tag: &str| {
        let (repository, target) = (lab::repository().display(), lab::build_path(".."));
        sh(format!(
            "{repository}/dist/publish {} {tag} {REGISTRY}/project",
            target.display()
        ))
    };

    let refused = publish("v99.0.0");
    assert!(
        !refused.success && refused.stderr.contains("the tag is v99.0.0"),
        "{refused:?}"
    );

    publish(&format!("v{VERSION}")).ok();
    let checked = sh("cat checked".to_owned()).ok();
    for ending in [
        "amd64.deb",
        "arm64.deb",
        ".rpm",
        ".tar.gz",
        ".oci.tar",
        ".tgz",
    ] {
        assert!(
            checked.contains(&format!("{ending}: OK")),
            "{ending}: {checked}"
        );
    }
    let image = format!("{REGISTRY}/project/proxy-rs:{VERSION}");
    let index = sh(format!(
        "skopeo inspect --raw --creds lab:secret docker://{image}"
    ))
    .ok();
    assert!(
        index.contains("amd64") && index.contains("arm64"),
        "{index}"
    );
    let chart = format!("oci://{REGISTRY}/project/charts/proxy-rs --version {VERSION}");
    let rendered = sh(format!(
        "helm template {chart} --username lab --password secret --set apiServer.host=192.0.2.1"
    ))
    .ok();
    assert!(rendered.contains(&image), "{rendered}");
}
