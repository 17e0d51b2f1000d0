apiVersion: v2
name: service
version: 2.0.0
