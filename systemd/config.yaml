# The config of the system's ppmq daemon. After an edit, run `ppmq check` and `systemctl reload ppmq`.
# Members of the group ppmq may connect.

ServerSocket: /run/ppmq/mq.sock   # ppmq.socket names the same path
DataPath: /var/lib/ppmq
AutoCreate: true                  # topics and subscribers are made on first use

# The status page and /metrics, for everyone on this host:
# Http: {Listen: "127.0.0.1:4681"}
# Anonymous: {Monitor: true}
