SECTIONS {
  .text.seldom : { *(.text.none) }
} INSERT AFTER .text;
