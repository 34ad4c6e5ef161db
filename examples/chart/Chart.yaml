apiVersion: v2
name: greeter
description: The smallest Helm release
version: 0.1.0
