//! A database keeps every committed row.

use blackbox::csi_driver::{CsiDriver, STAGE_UNSTAGE_VOLUME};
use blackbox::{ObjectExt, Pod, Test, Throwaway, eventually, json, lab, wait_for};

use crate::support::kill_kubelet;

const START_SCRIPT: &str = "
    export PGDATA=/data/db
    [ -d $PGDATA ] || { rm -rf /data/new; initdb --no-sync --no-locale -D /data/new && mv /data/new $PGDATA; }
    chmod 700 $PGDATA
    exec postgres -k /tmp -c listen_addresses= -c shared_buffers=8MB";
const PSQL: &str = "psql -h /tmp -qAt -v ON_ERROR_STOP=1";

struct Database {
    pod: Pod,
    uid: String,
    rows: u32,
}

impl Database {
    /// Waits for the server, checks that all rows are there, and commits more.
    fn check_and_write(&mut self) {
        let sql = |statement: &str| self.pod.try_sh("main", &format!("{PSQL} -c '{statement}'"));
        let ready = self.pod.until("a ready server", |pod| {
            pod.is("Ready") && pod["metadata"]["deletionTimestamp"].is_null()
        });
        eventually("the table", || {
            sql("create table if not exists rows (id int primary key)").success
        });
        assert_eq!(
            sql("select count(*), coalesce(max(id), 0) from rows").ok(),
            format!("{0}|{0}", self.rows)
        );
        sql(&format!(
            "insert into rows select generate_series({}, {})",
            self.rows + 1,
            self.rows + 1000
        ))
        .ok();
        self.rows += 1000;
        self.uid = ready.uid().to_owned();
    }

    fn check_successor(&mut self) {
        wait_for("a new pod", || {
            Some(self.pod.get()).filter(|pod| pod.is_object() && pod.uid() != self.uid)
        });
        self.check_and_write();
    }
}

#[test]
fn rows_survive_deletion_crashes_and_a_change_of_kubelet() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let driver = CsiDriver::deploy(&test, &node, "fsGroupPolicy: File", &[STAGE_UNSTAGE_VOLUME]);
    let mut volume = driver.create_claim("data", "", "");
    volume["name"] = "data".into();
    let container = json!({
        "name": "main", "image": "postgres:1", "command": ["sh", "-ec", START_SCRIPT],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    let spec = json!({
        "nodeName": node.name, "tolerations": [{"operator": "Exists"}], "containers": [container], "volumes": [volume],
        "securityContext": {"runAsUser": 999, "fsGroup": 999},
    });
    let labels = json!({"app": "db"});
    test.apply(json!({
        "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    }));
    let mut database = Database {
        pod: test.pod_named("db-0"),
        uid: String::new(),
        rows: 0,
    };
    database.check_and_write();
    database.pod.delete();
    database.check_successor();

    for method in [
        "NodeStageVolume",
        "NodePublishVolume",
        "NodeUnpublishVolume",
        "NodeUnstageVolume",
    ] {
        let hold = format!("hold-{method}");
        let seen = driver.calls(method).len();
        driver.inject_fault(&hold);
        let scale =
            |replicas: u8| test.patch("StatefulSet", "db", json!({"spec": {"replicas": replicas}}));
        scale(0);
        if !method.starts_with("NodeUn") {
            database.pod.until_gone();
            eventually("the volume to be unstaged", || !driver.is_staged());
            scale(1);
        }
        driver.wait_for_call(method, seen);
        kill_kubelet(&node);
        driver.clear_fault(&hold);
        scale(1);
        database.check_successor();
    }

    for kubelet in [lab::kubelet().other(), lab::kubelet()] {
        let seen = driver.calls("NodePublishVolume").len();
        let container = database.pod.get().container_id("main").to_owned();
        node.switch_kubelet(kubelet);
        driver.wait_for_call("NodePublishVolume", seen);
        database.check_and_write();
        assert_eq!(
            database.pod.get().container_id("main"),
            container,
            "the server went on running"
        );
        database.pod.delete();
        database.check_successor();
    }
    assert_eq!(database.rows, 10_000);
    test.delete("StatefulSet", "db");
}
