# Pass this file after hospital.yaml, on a host with the NVIDIA Container Toolkit.
services:
  client:
    image: glaucofed-client-cuda
    build: {target: client-cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
