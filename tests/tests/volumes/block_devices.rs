//! Block devices, raw or with a file system. Loop devices on the node's own files stand in for disks.

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::{Test, Throwaway, eventually, json, lab};

use crate::support::{
    create_bound_claim, delete_and_await_cleanup, local_volume_spec, merged, mounts_containing,
    with_volume,
};

/// Loop devices belong to the kernel and not to the node, so those of this test are detached at its end.
struct LoopDevices<'a> {
    test: &'a Test,
    node: &'a Throwaway,
}

impl<'a> LoopDevices<'a> {
    fn new(test: &'a Test, node: &'a Throwaway) -> Self {
        node.sh("mknod /dev/loop-control c 10 237; for number in {0..63}; do mknod /dev/loop$number b 7 $number; done");
        Self { test, node }
    }

    fn add(&self, name: &str) -> String {
        let file = format!("/var/tmp/{}-{name}", self.test.namespace);
        self.node.sh(&format!(
            "truncate -s 32M {file}; losetup --find --show {file}"
        ))
    }

    /// The test's disks, and the loop devices by which the kubelet holds them open.
    fn loops(&self) -> Vec<String> {
        let list = self
            .node
            .try_sh("losetup --list --noheadings --output NAME,BACK-FILE")
            .stdout;
        let own = list
            .lines()
            .filter(|line| line.contains(&self.test.namespace));
        own.filter_map(|line| Some(line.split_once(' ')?.0.to_owned()))
            .collect()
    }
}

impl Drop for LoopDevices<'_> {
    fn drop(&mut self) {
        self.node.try_sh(&format!(
            "systemctl stop kubelet; losetup --detach {}",
            self.loops().join(" ")
        ));
    }
}

#[test]
fn a_local_disk_is_formatted_only_if_it_is_blank() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let disks = LoopDevices::new(&test, &node);
    let [blank, taken] = ["blank", "taken"].map(|name| disks.add(name));
    let checksum = format!("cksum <{taken}");
    let before = node.sh(&format!("mkswap -q {taken}; {checksum}"));
    let refused = test.pod(
        "refused",
        node.spec(with_volume(
            create_bound_claim(&test, "taken", local_volume_spec(&node.name, &taken)),
            "",
        )),
    );

    let spec = node.spec(with_volume(
        create_bound_claim(&test, "blank", local_volume_spec(&node.name, &blank)),
        "",
    ));
    for (name, expected) in [("first", "ext4 x"), ("second", "ext4 xx")] {
        let pod = test.pod(name, &spec);
        assert_eq!(
            pod.sh("printf x >>/v/file; echo $(awk '$2 == \"/v\" {print $3}' /proc/mounts) $(cat /v/file)"),
            expected
        );
        delete_and_await_cleanup(&pod);
        eventually("the disk to be unmounted", || {
            mounts_containing(&node, &format!("{blank} ")).is_empty()
        });
    }
    refused.until_event("FailedMount", &taken);
    assert_eq!(node.sh(&checksum), before);
}

#[test]
fn raw_devices_are_mapped_and_either_kubelet_releases_them() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let disks = LoopDevices::new(&test, &node);
    let [own, driven] = ["own", "driven"].map(|name| disks.add(name));
    let driver = CsiDriver::deploy(
        &test,
        &node,
        "",
        &[STAGE_UNSTAGE_VOLUME, "GET_VOLUME_STATS"],
    );
    let by_driver = driver.create_claim(
        "driven",
        json!({"volumeAttributes": {"device": driven}}),
        "volumeMode: Block",
    );
    let devices = json!([{"name": "v", "devicePath": "/dev/own"}, {"name": "csi", "devicePath": "/dev/driven"}]);
    let spec = json!({"volumes": [merged(by_driver, "name: csi")], "containers": [{"volumeDevices": devices}]});
    let spec = node.spec(with_volume(
        create_bound_claim(
            &test,
            "own",
            merged(local_volume_spec(&node.name, &own), "volumeMode: Block"),
        ),
        spec,
    ));

    for successor in [lab::kubelet().other(), lab::kubelet()] {
        let word = &successor.as_str()[..4];
        driver.inject_fault("fail-NodePublishVolume");
        let pod = test.pod(word, &spec);
        pod.until_event("FailedMapVolume", "MapVolume.");
        driver.clear_fault("fail-NodePublishVolume");
        pod.until_event("SuccessfulMountVolume", "MapVolume.MapPodDevice succeeded");
        pod.sh(&format!(
            "for disk in own driven; do printf {word} | dd of=/dev/$disk conv=fsync; done"
        ));
        assert_eq!(
            node.sh(&format!("head -qc4 {own} {driven}")),
            word.repeat(2)
        );
        assert_eq!(disks.loops().len(), 4);
        if successor != lab::kubelet() {
            eventually("the sizes of both", || {
                let metrics = node.metrics();
                let sizes = metrics.lines().filter(|line| {
                    line.starts_with("kubelet_volume_stats_capacity_bytes{")
                        && !line.ends_with(" 0")
                });
                sizes.count() == 2
            });
        }
        let publications = driver.calls("NodePublishVolume").len();
        let unstagings = driver.calls("NodeUnstageVolume").len();
        node.switch_kubelet(successor);
        assert_eq!(
            driver.wait_for_call("NodePublishVolume", publications)["volumeCapability"]["block"],
            json!({})
        );
        delete_and_await_cleanup(&pod);
        driver.wait_for_call("NodeUnstageVolume", unstagings);
        assert_eq!(disks.loops().len(), 2);
        assert_eq!(mounts_containing(&node, "volumeDevices"), [""; 0]);
    }
}
