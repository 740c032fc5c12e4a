services:
  restricted:
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
  server:
    extends: restricted
    image: glaucofed-server
    build: {context: .., dockerfile: docker/Dockerfile, target: server}
  client:
    extends: restricted
    image: glaucofed-client
    build: {context: .., dockerfile: docker/Dockerfile, target: client}
