//! Generates test cases from a seed: a pod, and the steps that happen to it.

use blackbox::{ObjectExt, Value, json, lab};
use fastrand::Rng;

use crate::endpoint::PORT;
use crate::features::{Feature, FeatureCatalog, containers, handles_signals, manifest};

pub(crate) const IMAGES: [&str; 3] = [blackbox::BUSYBOX_IMAGE, "busybox:1.35", "busybox:latest"];
/// The number of steps between a history's creation and deletion. One more could double a back-off, and so the time of
/// a batch.
const MIDDLE_STEP_COUNT: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    Create,
    /// The CSI driver refuses this call for the pod's claim, until the next step.
    CreateWhileDriverFails(&'static str),
    Nothing,
    Exit {
        container: String,
        succeeds: bool,
    },
    Kill {
        container: String,
    },
    KillSandbox,
    StopSandbox,
    FailLivenessOnce,
    SetReadiness(bool),
    Resize(Value),
    Edit(Value),
    AddEphemeralContainer(Value),
    /// Affects all pods of a batch at once.
    RestartKubelet,
    Delete {
        grace_seconds: Option<u32>,
    },
    DeleteWhileDriverFails(&'static str),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Case {
    pub(crate) features: Vec<Feature>,
    pub(crate) steps: Vec<Step>,
}

impl Case {
    pub(crate) fn has_exclusive_cpu(&self) -> bool {
        self.features.contains(&exclusive_cpu_and_claim())
    }

    pub(crate) fn manifest(&self) -> Value {
        manifest(&self.features).expect("features that fit together")
    }

    pub(crate) fn has_claim(&self) -> bool {
        self.manifest().to_string().contains("$CLAIM")
    }
}

/// Draws the cases of one batch. `is_valid` asks the API server.
pub(crate) struct Generator<'a> {
    random: Rng,
    catalog: FeatureCatalog,
    is_valid: &'a dyn Fn(&Value) -> bool,
}

impl<'a> Generator<'a> {
    pub(crate) fn new(seed: u64, is_valid: &'a dyn Fn(&Value) -> bool) -> Self {
        Self {
            random: Rng::with_seed(seed),
            catalog: FeatureCatalog::new(),
            is_valid,
        }
    }

    pub(crate) fn pods(&mut self, count: usize) -> Vec<Case> {
        let steps = vec![
            Step::Create,
            Step::Delete {
                grace_seconds: None,
            },
        ];
        (0..count)
            .map(|index| Case {
                // The node has only one CPU to give.
                features: match index {
                    0 => vec![exclusive_cpu_and_claim()],
                    _ => self.features(Vec::new(), 14),
                },
                steps: steps.clone(),
            })
            .collect()
    }

    pub(crate) fn histories(&mut self, count: usize) -> Vec<Case> {
        let restart_before = self.random.usize(1..=MIDDLE_STEP_COUNT + 1);
        let mut cases: Vec<_> = (0..count).map(|_| self.history()).collect();
        for case in &mut cases {
            case.steps.insert(restart_before, Step::RestartKubelet);
        }
        cases
    }

    fn features(&mut self, first: Vec<Feature>, max_count: usize) -> Vec<Feature> {
        let mut features = first.clone();
        for _ in 0..self.random.usize(max_count / 3..=max_count) {
            let pod = manifest(&features).expect("features that fit together");
            let Some(feature) = self.catalog.draw(&mut self.random, &pod) else {
                continue;
            };
            features.push(feature);
            if manifest(&features).is_none() {
                features.pop();
            }
        }
        if self.are_compatible(&features) {
            return features;
        }
        // Most pods are valid as drawn. For the others, add the features one by one and keep those that the API server
        // accepts.
        let mut kept = first;
        for feature in features.split_off(kept.len()) {
            kept.push(feature);
            if !self.are_compatible(&kept) {
                kept.pop();
            }
        }
        kept
    }

    fn are_compatible(&self, features: &[Feature]) -> bool {
        manifest(features).is_some_and(|pod| (self.is_valid)(&pod))
    }

    fn history(&mut self) -> Case {
        let mut first = vec![switchable_probes()];
        if self.random.bool() {
            first.push(resizable(self.pick(["NotRequired", "RestartContainer"])));
        }
        let features = self.features(first, 9);
        let mut case = Case {
            features,
            steps: Vec::new(),
        };
        let pod = case.manifest();
        let driver_may_fail = case.has_claim();
        case.steps
            .push(match driver_may_fail && self.random.bool() {
                true => Step::CreateWhileDriverFails(
                    self.pick(["NodeStageVolume", "NodePublishVolume"]),
                ),
                false => Step::Create,
            });
        // The pod starts once the driver works again, and a step would race with that.
        if case.steps != [Step::Create] {
            case.steps.push(Step::Nothing);
        }
        while case.steps.len() <= MIDDLE_STEP_COUNT {
            let step = self.step(&pod);
            case.steps.push(step);
        }
        case.steps
            .push(match driver_may_fail && self.random.bool() {
                true => Step::DeleteWhileDriverFails(
                    self.pick(["NodeUnpublishVolume", "NodeUnstageVolume"]),
                ),
                false => Step::Delete {
                    grace_seconds: self.pick([None, None, Some(3), Some(0)]),
                },
            });
        if driver_may_fail {
            case.steps.push(Step::Nothing);
        }
        case
    }

    fn step(&mut self, pod: &Value) -> Step {
        let mut targets = containers(pod);
        targets.retain(|container| handles_signals(container));
        let container = self.pick_from(&targets)["name"].text().to_owned();
        match self.random.u8(..13) {
            0..=2 => Step::Exit {
                container,
                succeeds: self.random.bool(),
            },
            3 => Step::Kill { container },
            4 => Step::KillSandbox,
            5 => Step::StopSandbox,
            6 => Step::FailLivenessOnce,
            7 => Step::SetReadiness(self.random.u8(..4) == 0),
            8 | 9 => Step::Resize(self.resize()),
            10 | 11 => Step::Edit(self.edit(&container)),
            _ => {
                let target = self.pick([Value::Null, container.into()]);
                Step::AddEphemeralContainer(
                    json!({"name": "debugger", "targetContainerName": target}),
                )
            }
        }
    }

    fn resize(&mut self) -> Value {
        let resources = self.pick([
            json!({"requests": {"cpu": "7m"}}),
            json!({"limits": {"cpu": "700m"}}),
            json!({"limits": {"memory": "128Mi"}}),
            json!({"requests": {"memory": "4Mi"}, "limits": {"cpu": "300m", "memory": "48Mi"}}),
            json!({"requests": {"cpu": "900"}, "limits": {"cpu": "900"}}),
        ]);
        json!({"spec": {"containers": [{"name": "main", "resources": resources}]}})
    }

    fn edit(&mut self, container: &str) -> Value {
        let list = if container == "sidecar" {
            "initContainers"
        } else {
            "containers"
        };
        let image = self.pick(IMAGES);
        self.pick([
            json!({"spec": {list: [{"name": container, "image": image}]}}),
            json!({"metadata": {"labels": {"app": "edited"}, "annotations": {"note": "edited"}}}),
            json!({"spec": {"activeDeadlineSeconds": 1}}),
            json!({"spec": {"tolerations": [{"operator": "Exists"}]}}),
        ])
    }

    fn pick<T: Clone, const N: usize>(&mut self, options: [T; N]) -> T {
        self.pick_from(&options)
    }

    fn pick_from<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.random.usize(..options.len())].clone()
    }
}

fn switchable_probes() -> Feature {
    let probe = |path: &str| {
        let request = json!({"host": lab::HUB_IP, "port": PORT, "path": path});
        json!({"httpGet": request, "periodSeconds": 2, "timeoutSeconds": 20, "failureThreshold": 1})
    };
    let probes = json!({"livenessProbe": probe("/live"), "readinessProbe": probe("/ready")});
    Feature::new(Value::Null, "main", probes)
}

fn resizable(policy: &str) -> Feature {
    let container = json!({
        "resources": {"requests": {"cpu": "2m", "memory": "8Mi"}, "limits": {"cpu": "500m", "memory": "64Mi"}},
        "resizePolicy": [{"resourceName": "memory", "restartPolicy": policy}],
    });
    Feature::new(Value::Null, "main", container)
}

fn exclusive_cpu_and_claim() -> Feature {
    let claim = json!({"name": "gpu", "resourceClaimName": "$RESOURCE_CLAIM"});
    let resources = json!({"limits": {"cpu": 1, "memory": "64Mi"}, "claims": [{"name": "gpu"}]});
    let pod = json!({"spec": {"resourceClaims": [claim]}});
    Feature::new(pod, "main", json!({"resources": resources}))
}
