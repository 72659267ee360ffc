//! What the Dockerfile's builder is given.

/// Cargo builds nothing in a workspace that lacks one of its members.
#[test]
fn the_builder_gets_every_member_of_the_workspace() {
    let manifest = toml::de::DeTable::parse(include_str!("../../Cargo.toml")).unwrap();
    let members = manifest.get_ref()["workspace"].get_ref().get("members").unwrap();
    for member in members.get_ref().as_array().unwrap() {
        let rule = format!("!{}", member.get_ref().as_str().unwrap());
        assert!(include_str!("../../.dockerignore").lines().any(|line| line == rule), "{rule}");
    }
}
