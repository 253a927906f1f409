"""What all routes need of HTTP: the gate, bodies, replies and problem documents."""
