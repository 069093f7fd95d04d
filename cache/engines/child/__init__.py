"""What the engines that live in a child process share."""
