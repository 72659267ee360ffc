//! The chart as Helm renders it, and its pods as local commands.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use serde::Deserialize;
use serde_json::Value;

use crate::clients::or_skip;
use crate::harness::{BROOD, Exited, Process, Sandbox};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/brood");

/// Says so if the test must be skipped.
pub fn has_helm() -> bool {
    let found = Command::new("helm").arg("version").stdout(Stdio::null()).status().is_ok();
    or_skip(found, "BROOD_TEST_HELM", "helm is not on PATH")
}

/// `helm template` with `values`, in which `corpus.claim` is `books` unless they say otherwise.
pub fn template(name: &str, values: &str) -> Exited {
    let sandbox = Sandbox::new();
    sandbox.write("base.yaml", "corpus: {claim: books}");
    sandbox.write("values.yaml", values);
    let mut helm = sandbox.command_as("helm".as_ref(), "template -f base.yaml -f values.yaml");
    Process::start(helm.args([name, CHART]).env("KUBECONFIG", sandbox.path("no-cluster"))).wait()
}

/// The objects of a release.
pub struct Release(pub Vec<Value>);

impl Release {
    pub fn render(name: &str, values: impl ToString) -> Self {
        let rendered = template(name, &values.to_string());
        let documents = serde_norway::Deserializer::from_str(&rendered.exits(0).stdout);
        Self(documents.map(|document| Value::deserialize(document).unwrap()).collect())
    }

    pub fn of_kind(&self, kind: &str) -> Option<&Value> {
        self.0.iter().find(|object| object["kind"] == kind)
    }

    /// The Deployment or Job of `coordinator`, `workers` or `decode`.
    pub fn role(&self, role: &str) -> Option<&Value> {
        self.0.iter().find(|object| object["metadata"]["labels"]["app.kubernetes.io/component"] == role)
    }

    pub fn pod(&self, role: &str) -> &Value {
        &self.role(role).unwrap()["spec"]["template"]["spec"]
    }

    pub fn container(&self, role: &str) -> &Value {
        &self.pod(role)["containers"][0]
    }

    /// A container's variables, as the kubelet resolves them.
    pub fn variables(&self, role: &str) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::new();
        for variable in list(&self.container(role)["env"]) {
            let source = &variable["valueFrom"];
            let value = match (source.get("secretKeyRef"), source.get("configMapKeyRef")) {
                (Some(key), _) => from_base64(self.data("Secret", key)),
                (_, Some(key)) => self.data("ConfigMap", key).to_owned(),
                _ => expand(text(&variable["value"]), &variables),
            };
            variables.insert(text(&variable["name"]).to_owned(), value);
        }
        variables
    }

    fn data(&self, kind: &str, key: &Value) -> &str {
        let object = self.of_kind(kind).unwrap();
        assert_eq!(object["metadata"]["name"], key["name"]);
        text(&object["data"][text(&key["key"])])
    }

    /// A container's command line, as the kubelet expands it.
    pub fn words(&self, role: &str) -> Vec<String> {
        let (container, variables) = (self.container(role), self.variables(role));
        let words = list(&container["command"]).iter().chain(list(&container["args"]));
        words.map(|word| expand(text(word), &variables)).collect()
    }

    /// The container of the pod named `pod` as a local command. Its volumes are folders on the desk, named for their
    /// claims. `listen` stands for the coordinator's own address and `service` for the Service's.
    pub fn command(&self, sandbox: &Sandbox, role: &str, pod: &str, listen: &str, service: &str) -> Command {
        let words = self.words(role);
        assert_eq!(words[0], "brood");
        self.inside(sandbox, role, pod, [listen, service], BROOD, &words[1..])
    }

    /// The command of that container's readiness probe.
    pub fn probe(&self, sandbox: &Sandbox, role: &str, pod: &str, service: &str) -> Command {
        let words = list(&self.container(role)["readinessProbe"]["exec"]["command"]);
        let words: Vec<_> = words.iter().map(|word| expand(text(word), &self.variables(role))).collect();
        let path = format!("{}:{}", Path::new(BROOD).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut command = self.inside(sandbox, role, pod, ["", service], &words[0], &words[1..]);
        command.env("PATH", path);
        command
    }

    fn inside(
        &self,
        sandbox: &Sandbox,
        role: &str,
        pod: &str,
        addresses: [&str; 2],
        program: &str,
        words: &[String],
    ) -> Command {
        let [listen, service] = addresses;
        let (container, spec) = (self.container(role), self.of_kind("Service").unwrap());
        let dialled = format!("{}:{}", text(&spec["metadata"]["name"]), spec["spec"]["ports"][0]["port"]);
        let mounts = self.mounts(sandbox, role, pod);
        let localise = |word: &str| {
            let (flag, value) = word.split_at(word.find('=').map_or(0, |at| at + 1));
            let mounted = mounts.iter().find_map(|(at, folder)| Some(format!("{folder}{}", value.strip_prefix(at)?)));
            let own = |port: &str| port == container["ports"][0]["containerPort"].to_string().as_str();
            match value {
                _ if value.strip_prefix("0.0.0.0:").is_some_and(own) => format!("{flag}{listen}"),
                _ if value.strip_prefix("127.0.0.1:").is_some_and(own) => format!("{flag}{service}"),
                // The test learns the port from the address file.
                _ if value == dialled && flag == "--advertise=" => format!("{flag}127.0.0.1"),
                _ if value == dialled => format!("{flag}{service}"),
                _ => format!("{flag}{}", mounted.as_deref().unwrap_or(value)),
            }
        };
        let mut command = Command::new(program);
        command.args(words.iter().map(|word| localise(word))).env_clear().envs(INJECTED).stdin(Stdio::null());
        command.envs(self.variables(role).iter().map(|(name, value)| (name, localise(value))));
        command
            .current_dir(container["workingDir"].as_str().map_or_else(|| sandbox.path(""), |dir| localise(dir).into()));
        command
    }

    fn mounts(&self, sandbox: &Sandbox, role: &str, pod: &str) -> Vec<(&str, String)> {
        let mut mounts = Vec::new();
        for mount in list(&self.container(role)["volumeMounts"]) {
            let volume = list(&self.pod(role)["volumes"]).iter().find(|volume| volume["name"] == mount["name"]);
            let folder = match volume.unwrap()["persistentVolumeClaim"]["claimName"].as_str() {
                Some(claim) => sandbox.path(claim),
                None => sandbox.path(pod).join(text(&mount["name"])),
            };
            std::fs::create_dir_all(&folder).unwrap();
            mounts.push((text(&mount["mountPath"]), folder.to_str().unwrap().to_owned()));
        }
        mounts
    }
}

/// What Kubernetes sets for a Service named `brood` in pods that leave service links on.
const INJECTED: [(&str, &str); 8] = [
    ("BROOD_SERVICE_HOST", "127.0.0.1"),
    ("BROOD_SERVICE_PORT", "1"),
    ("BROOD_SERVICE_PORT_BROOD", "1"),
    ("BROOD_PORT", "tcp://127.0.0.1:1"),
    ("BROOD_PORT_7447_TCP", "tcp://127.0.0.1:1"),
    ("BROOD_PORT_7447_TCP_PROTO", "tcp"),
    ("BROOD_PORT_7447_TCP_PORT", "1"),
    ("BROOD_PORT_7447_TCP_ADDR", "127.0.0.1"),
];

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// Kubernetes' rule: `$$` is `$`, and `$(NAME)` is that variable if there is one.
fn expand(word: &str, variables: &BTreeMap<String, String>) -> String {
    let substitute =
        |part: &str| variables.iter().fold(part.to_owned(), |part, (name, to)| part.replace(&format!("$({name})"), to));
    word.split("$$").map(substitute).collect::<Vec<_>>().join("$")
}

fn from_base64(encoded: &str) -> String {
    use base64::Engine;
    String::from_utf8(base64::engine::general_purpose::STANDARD.decode(encoded).unwrap()).unwrap()
}
