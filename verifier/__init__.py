"""All that is known of the target model: its files, identity, tokenizer, taps and head."""
