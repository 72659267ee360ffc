apiVersion: v2
name: brood
description: One brood training run, with its coordinator and GPU workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
