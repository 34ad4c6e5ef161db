version: 0.1
log: {level: error}
http: {addr: "@ADDRESS@"}
storage: {filesystem: {rootdirectory: "@FOLDER@"}}
